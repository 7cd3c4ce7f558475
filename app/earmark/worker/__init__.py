"""The task registry, the scheduler and the job queues."""
