"""Markdown tables."""


def print_table(head, rows):
    print(f"| {' | '.join(head)} |\n|---|{'--:|' * (len(head) - 1)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)


def print_targets(rows):
    """Each row is a name, a figure, its target, and whether it is met."""
    print_table(
        ("", "Measured", "Target", ""), [(*row, "met" if is_met else "missed") for *row, is_met in rows]
    )
