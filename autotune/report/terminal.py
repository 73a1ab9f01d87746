"""Prints an answer."""

from rich.console import Console

from autotune.report.summary import Section


def print_answer(headline: str, sections: list[Section]) -> None:
    """Prints a headline and its sections on standard output."""
    # No wrapping, so that paths and code can be copied.
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    console.print(f"\n{headline}", style="bold")
    for section in sections:
        console.print(f"\n{section.title}", style="bold")
        for line in section.lines:
            console.print(f"  {line}")
