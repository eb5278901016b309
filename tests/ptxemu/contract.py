"""`ptxas` may fuse a product and a sum that name no rounding. This fuses all such pairs within a block."""

import re

from ptxemu.parse import Instruction


def contract(block: list[Instruction]) -> list[Instruction]:
    """The block with each such sum replaced by `fused`, which is not PTX: ±a·b ± c, rounded once."""
    products: dict[str, Instruction] = {}
    result = []
    for instruction in block:
        plain = re.fullmatch(r"(mul|add|sub)\.(f32|f32x2|f64)", instruction.opcode)
        result.append(instruction)
        if plain and plain[1] != "mul":
            target, left, right = instruction.operands
            sign = "-" if plain[1] == "sub" else "+"
            for product, other, signs in ((right, left, sign + "+"), (left, right, "+" + sign)):
                if product in products:
                    operands = [target, *products[product].operands[1:], other]
                    result[-1] = instruction._replace(opcode=f"fused.{signs}.{plain[2]}", operands=operands)
        for target in instruction.operands[:1]:
            changed = target if isinstance(target, list) else [target]
            products = {k: p for k, p in products.items() if not any(x in p.operands for x in changed)}
            if (
                plain
                and plain[1] == "mul"
                and not instruction.guard
                and target not in instruction.operands[1:]
            ):
                products[target] = instruction
    return result
