"""What keeps the package right under signals, threads, finalizers and forks."""
