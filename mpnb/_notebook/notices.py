"""What a call says when it can't give what the plain loop would."""


def lost_change(name: str) -> str:
    return (
        f"A task changed its worker's copy of {name}; the notebook's is unchanged, but that "
        "worker's later items saw the change. Change a copy, and return what you need."
    )


def lost_training(name: str) -> str:
    return (
        f"A task changed its worker's copy of {name}; the notebook's is unchanged, and each item "
        "starts from it. Return the result, or use `mpnb.share` to work on it together."
    )


def changed_late(name: str) -> str:
    return (
        f"A task changed its worker's copy of {name} partway through, so other items of its batch "
        "may have seen that; the notebook's is unchanged. Use `copy.deepcopy` in the task for "
        "independent items, or `mpnb.share` to work on it together."
    )


def same_draws(name: str) -> str:
    return (
        f"Every item got a copy of the random generator in {name}, and so drew the same numbers. "
        "Give each item its own seed, or use the generator as a global."
    )


def slow_check(name: str, seconds: float) -> str:
    return (
        f"Each of these calls spends {seconds * 1000:.0f} ms checking that {name} is unchanged. "
        "Give all the items to one `map` or `imap`, or load it in an initializer."
    )
