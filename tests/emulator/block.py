"""Runs a launch: one block after another, and a block's threads in step for as long as they branch alike."""

from itertools import product
from typing import NamedTuple

import numpy as np

from emulator import arithmetic, tensor_cores, transfers  # noqa: F401 (they fill the instruction set)
from emulator.faults import Fault, MissingBarrier
from emulator.global_memory import GlobalMemory
from emulator.instruction_set import implementation, implements
from emulator.ptx import Register, parse
from emulator.registers import EVERY_THREAD, WARP, Registers, constant
from emulator.shared_memory import SharedMemory


class Launch(NamedTuple):
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    arguments: list[int]  # the bits of each parameter


@implements("bra", "ret", modifiers="uni")
def branch(block, instruction):
    """`Block.run` follows branches itself."""


class Program:
    """A kernel of which every instruction is known, whether or not a launch will reach it."""

    def __init__(self, ptx):
        self.kernel = kernel = parse(ptx)
        self.functions = [implementation(instruction) for instruction in kernel.instructions]
        self.barriers = {
            position
            for position, instruction in enumerate(kernel.instructions)
            if self.functions[position] is transfers.barrier and "warp" not in instruction.modifiers
        }
        self.meeting_points = self.barriers | set(kernel.labels.values())

    def run(self, launch, tensors):
        """`tensors` are all that the launch may touch."""
        memory = GlobalMemory(tensors)
        with np.errstate(all="ignore"):
            for index in product(*map(range, launch.grid)):
                memory.next_block()
                Block(self, launch, index, memory).run()


class Block:
    def __init__(self, program, launch, index, memory):
        self._program, self._index = program, index
        self.memory = memory
        self.shared = SharedMemory(launch.shared_bytes, launch.threads // WARP)
        self.registers = registers = Registers(launch.threads)
        threads = np.arange(launch.threads)
        self.warps, self.lanes = np.divmod(threads, WARP)

        uniform = {
            "%tid": (0, 0, 0),
            "%ntid": (launch.threads, 1, 1),
            "%ctaid": index,
            "%nctaid": launch.grid,
        }
        for name, values in uniform.items():
            for axis, value in zip("xyz", values, strict=True):
                registers.write(Register(f"{name}.{axis}", 32), constant(value, "b32", launch.threads))
        registers.write(Register("%tid.x", 32), threads)
        registers.write(Register("%laneid", 32), self.lanes)
        for parameter, value in zip(program.kernel.parameters, launch.arguments, strict=True):
            registers.write(parameter, np.full(launch.threads, value, np.uint64))

    def run(self):
        """When threads have parted, those furthest behind go first, and those at a barrier last."""
        barriers = self._program.barriers
        waiting = {0: np.ones(self.registers.threads, bool)}  # the threads at each position
        while waiting:
            position = min(waiting, key=lambda position: (position in barriers, position))
            threads = waiting.pop(position)
            if position in barriers and waiting:
                raise MissingBarrier(f"threads wait at different barriers{self._place(position)}")
            for target, moved in self._advance(position, threads):
                if moved.any():
                    waiting[target] = waiting.get(target, False) | moved

    def _advance(self, position, threads):
        """Run up to a branch, a label or a barrier. Return the positions to go on from, each with its threads."""
        program, registers = self._program, self.registers
        unguarded = EVERY_THREAD if threads.all() else threads
        while True:
            instruction, function = program.kernel.instructions[position], program.functions[position]
            chosen = threads & registers.read(instruction.guard, "pred") if instruction.guard else threads
            if function is branch:
                taken = [(program.kernel.labels[label], chosen) for label in instruction.operands]
                return [*taken, (position + 1, threads & ~chosen)]
            if instruction.guard:
                registers.active = EVERY_THREAD if chosen.all() else chosen
            else:
                registers.active = unguarded
            if not instruction.guard or chosen.any():
                try:
                    function(self, instruction)
                except Fault as fault:
                    raise type(fault)(f"{fault}{self._place(position)}") from None
            position += 1
            if position in program.meeting_points:
                return [(position, threads)]

    def _place(self, position):
        kernel = self._program.kernel
        instruction = kernel.instructions[position]
        return f"\n  in {kernel.name}, block {self._index}, {instruction.source}\n  {instruction.text}"
