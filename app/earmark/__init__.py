"""The Earmark service. Its packages are layers: each imports only those below it."""
