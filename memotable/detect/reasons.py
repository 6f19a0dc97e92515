"""The usual values of `Monitor.reason`, which says why an entry is checked as it is.

A watch that was refused or lost gives the message of its DetectorLostError instead.
"""

PRIVATE_MEMORY = "private memory"
TOO_SMALL = "small"
NOT_YET_WATCHED = "not yet watched"
TRUSTED = "trusted"
REWRITTEN = "rewritten before most calls"
PINNED = "page-locked memory"

# The report shows these in place of the reasons that do not explain themselves.
EXPLANATIONS = {
    PRIVATE_MEMORY: "its memory is private, so the kernel reports each write",
    TOO_SMALL: "it is small, so reading it is as quick as asking the kernel",
    NOT_YET_WATCHED: "a watch is worth its cost only once there has been a hit",
    TRUSTED: "validate='trust'",
}
