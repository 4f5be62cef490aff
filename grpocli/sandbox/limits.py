"""What a session may use, besides the CPU time and the output that the caller sets."""

MEMORY_BYTES = 2 << 30  # address space, of which Python, numpy and sympy take a small part
FOLDER_BYTES = 64 << 20
FOLDER_FILES = 256  # counting folders
OPEN_FILES = 32
MESSAGE_BYTES = 1 << 20
# These two count through one call.
BLOCKED_SECONDS = 30.0
FUNCTION_CALLS = 1000
# A reward's program may relay every one of a row's tests, with its arguments, through its functions.
PROGRAM_FUNCTION_CALLS = 50_000
PROGRAM_MESSAGE_BYTES = 16 << 20


def message_bytes(is_program: bool) -> int:
    return PROGRAM_MESSAGE_BYTES if is_program else MESSAGE_BYTES


def output_bytes(max_output_chars: int) -> int:
    """Enough UTF-8 to show more than `max_output_chars` characters, so that a cut is noticed."""
    return 4 * (max_output_chars + 1)
