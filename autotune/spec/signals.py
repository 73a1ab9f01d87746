"""The signals that ask a command to save its work and stop."""

import signal


def stop_signals() -> list[signal.Signals]:
    """Gives Ctrl-C, SIGTERM and SIGHUP. A SIGHUP that was ignored at the start, as under `nohup`, stays ignored.

    Ctrl-C counts even if it was ignored, because a shell starts every background command in that way.
    """
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    return signals
