"""Reads a compiled kernel for what no result of the interpreter can show."""

import inspect
import re

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([\w.]+)\s*([^;]*);")
_MOST_PENDING = 4  # groups that are told apart; older ones are merged


def _registers(operand, count):
    found = re.match(r"R(\d+)", operand)
    return frozenset(range(int(found[1]), int(found[1]) + count) if found else ())


def _written(opcode, operands):
    name, *suffixes = opcode.split(".")
    count = 1
    if name == "LDSM":
        count = int(suffixes[-1]) if suffixes[-1] in ("2", "4") else 1
    elif name == "HGMMA":
        count = int(suffixes[0].split("x")[1]) // 2
    elif name == "HMMA" or "128" in suffixes:
        count = 4
    elif name == "CS2R" or {"64", "WIDE"} & set(suffixes):
        count = 2
    follows_predicate = name in ("SHFL", "LOP3") and operands[0].startswith("P")
    return _registers(operands[follows_predicate], count)


def races(sass):
    """The instructions that may overwrite registers which a `wgmma` is still reading.

    Its left operand, if in registers, is in use until a wait covers its group. This follows every
    path through the code, with the groups that are pending along it.
    """
    code = _INSTRUCTION.findall(sass)
    places = {int(address, 16): n for n, (address, *_) in enumerate(code)}
    start = 0, (frozenset(),)  # the last group is the one that is not yet closed
    waiting, seen, found = [start], {start}, set()
    while waiting:
        n, groups = waiting.pop()
        address, condition, opcode, rest = code[n]
        operands = [operand.strip() for operand in rest.split(",")]
        if any(groups) and _written(opcode, operands) & frozenset().union(*groups):
            found.add(f"{address}: {opcode} {rest.strip()}")
        if opcode.startswith("HGMMA"):
            groups = (*groups[:-1], groups[-1] | _registers(operands[1], 4))
            groups += (frozenset(),) * (operands[-1] == "gsb0")
            if len(groups) > _MOST_PENDING:
                groups = (groups[0] | groups[1], *groups[2:])
        elif opcode.startswith("WARPGROUP.DEPBAR") and not condition:
            groups = groups[-1 - int(operands[1], 16) :]
        jumps = opcode.startswith("BRA")
        following = [places[int(operands[-1].split()[-1], 16)]] if jumps else []
        ends = opcode == "EXIT" or (opcode == "BRA" and len(operands) == 1)
        if (condition or not ends) and n + 1 < len(code):
            following.append(n + 1)
        states = {(place, groups) for place in following} - seen
        seen |= states
        waiting += states
    return sorted(found)


def access_widths(ptx, functions):
    """The bytes that a thread moves at once, in the reads and writes of these functions."""
    lines = set()
    for function in functions:
        source, start = inspect.getsourcelines(function)
        # Triton's cache may hold the same kernel from another checkout.
        name = re.escape(function.__module__.replace(".", "/") + ".py")
        for file in re.findall(rf'\.file\s+(\d+) ".*/{name}"', ptx):
            lines |= {(file, str(line)) for line in range(start, start + len(source))}
    widths, place = set(), None
    for text in ptx.splitlines():
        location = re.match(r"\s*\.loc\s+(\d+) (\d+)", text)
        place = location.groups() if location else place
        copy = re.search(r"cp\.async\.c[ag]\.shared\.global.*\], (\w+)", text)
        plain = re.search(r"\b(?:ld|st)\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", text)
        if place in lines and (copy or plain):
            widths.add(int(copy[1], 0) if copy else int(plain[1] or 1) * int(plain[2]) // 8)
    return sorted(widths)
