"""A SIPREC session recording server (RFC 7866) that passes the customer's stream to the call handler."""
