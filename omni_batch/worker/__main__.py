"""Entry point of the worker process."""

from omni_batch.worker.main import main

if __name__ == "__main__":
    main()
