"""The int32 words that `find_prefixes` leaves, as torch and every kernel read them.

A header, an entry for each request, room for as many groups, and the groups' query tokens. A
request's keys are up to `LEVELS` shared parts, each read by a group, and then its private part.
"""

from enum import IntEnum, auto

LEVELS = 3
PARTS = 1 + LEVELS  # part 0 is the private one, and part 1 + i that of level i
GRAIN = 64  # shared parts begin and end at multiples of this many keys, and so on tiles
MOST_REQUESTS = 1024  # later ones in a batch share nothing
MOST_QUERIES = 16  # a request with more fills a block by itself
# In grains. Another part costs each member a partial result, and the group a restart.
LEAST_PART, LEAST_SAVED = 2, 8
# Groups need a second kernel, and are always merged. So a batch shares only if that saves
# these bytes, and one in this many of its keys.
LEAST_SAVED_BYTES, LEAST_SAVED_SHARE = 24 << 20, 8
MOST_WORK = 2**26
PACE_UNIT = 16  # the time of a private grain, in the unit in which that of a shared one is given
RESTART_GRAINS = 2  # that take as long as beginning a request or a group
EVENED_SHARE = 8  # equal private parts give up one in this many teams, to begin where shares do
# Odd multipliers of a request's checksum: for its pages, its length and its two query bounds.
MIXERS = (0x2545F491, 0x1B873593, 0x27D4EB2F, 0x165667B1)


class _Words(IntEnum):
    """Places within a record. `WORDS` is its size."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count


class Header(_Words):
    GROUPS = auto()  # 0 where sharing does not pay
    # Grains, each at most MOST_WORK: of the groups, the same times their tokens, and the others.
    SHARED = auto()
    ATTENDED = auto()
    PRIVATE = auto()
    WORDS = auto()


class Part(_Words):
    """One level of a request. It begins where the level before ends."""

    OWNER = auto()  # the request through whose table it is read
    END = auto()  # 0 at the levels that the request does not use
    # The finder's notes: the group's first member, the tokens of those before this one, and, in
    # that first member, all its tokens and their first place.
    HEAD = auto()
    OFFSET = auto()
    TOKENS = auto()
    PLACE = auto()
    WORDS = auto()


class Entry(IntEnum):
    PRIVATE = 0  # the first key that the request reads alone
    CHECKSUM = 1  # of what it was found from
    PARTS = 2
    WORDS = PARTS + LEVELS * Part.WORDS


class Group(_Words):
    OWNER = auto()
    BEGIN = auto()
    END = auto()
    PLACE = auto()  # of its first token; groups lie in the order of their places
    TOKENS = auto()
    PART = auto()
    WORDS = auto()


# Plain numbers, which torch.compile can trace.
_HEADER_WORDS, _REQUEST_WORDS = int(Header.WORDS), int(Entry.WORDS + Group.WORDS)


def first_group_word(batch: int) -> int:
    return Header.WORDS + batch * Entry.WORDS


def first_member_word(batch: int) -> int:
    return _HEADER_WORDS + batch * _REQUEST_WORDS


def buffer_words(batch: int, max_q_len: int) -> int:
    return first_member_word(batch) + LEVELS * batch * min(max_q_len, MOST_QUERIES)


def c_declarations() -> list[str]:
    """The layout as lines of the generated header, for CUDA and HIP."""
    places = (
        f"constexpr int k{record.__name__}{name.title()} = {place};"
        for record in (Header, Entry, Part, Group)
        for name, place in record.__members__.items()
    )
    numbers = {
        "PrefixParts": PARTS,
        "MostWork": MOST_WORK,
        "PaceUnit": PACE_UNIT,
        "RestartGrains": RESTART_GRAINS,
        "EvenedShare": EVENED_SHARE,
    }
    return [*(f"constexpr int k{name} = {value};" for name, value in numbers.items()), *places]
