import sys
import threading


def releases_the_gil(work):
    """Whether this thread gets to run while `work` does, on another."""
    done = threading.Event()
    thread = threading.Thread(target=lambda: (work(), done.set()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # this thread now runs again only if the other gives the GIL up
    try:
        thread.start()
        ran_meanwhile = not done.is_set()
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    return ran_meanwhile
