"""A builder of LLVM functions whose values have Python's operators, so that a kernel reads as the loops it runs."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

from gpuprox._backends.cpu.target import Target

LLVM_TYPES = {"float32": "float", "float64": "double", "int8": "i8", "int32": "i32", "int64": "i64"}
BITS = {"float": 32, "double": 64, "i1": 1, "i8": 8, "i32": 32, "i64": 64}


def _arithmetic(for_integers: str, for_floats: str = "") -> tuple[Callable[..., Value], Callable[..., Value]]:
    def apply(a: Value, b: Any) -> Value:
        a, b = a.match(b)
        return a.code.emit(a.kind, a.lanes, f"{for_floats if a.is_float else for_integers} {a}, {b.name}")

    return apply, lambda b, a: apply(b.like(a), b)


def _comparison(for_integers: str, for_floats: str) -> Callable[..., Any]:
    return lambda a, b: a.compare(f"fcmp {for_floats}" if a.is_float else f"icmp {for_integers}", b)


class Value:
    """A number, or a vector of them if it has `lanes`. Mixing the two repeats the number."""

    def __init__(self, code: Code, kind: str, lanes: int, name: str) -> None:
        self.code = code
        self.kind = kind  # LLVM's name for the type of one lane
        self.lanes = lanes
        self.name = name
        self.is_float = kind in ("float", "double")
        self.type = f"<{lanes} x {kind}>" if lanes else kind

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__, __radd__ = _arithmetic("add", "fadd")
    __sub__, __rsub__ = _arithmetic("sub", "fsub")
    __mul__, __rmul__ = _arithmetic("mul", "fmul")
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv")
    __floordiv__ = _arithmetic("sdiv")[0]
    __and__ = _arithmetic("and")[0]
    __or__ = _arithmetic("or")[0]
    __xor__ = _arithmetic("xor")[0]
    __lshift__ = _arithmetic("shl")[0]
    __rshift__ = _arithmetic("ashr")[0]
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    __eq__, __ne__ = _comparison("eq", "oeq"), _comparison("ne", "une")

    def __neg__(self) -> Value:
        return self.code.emit(self.kind, self.lanes, f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.call("fabs")

    def like(self, number: float) -> Value:
        return self.code.constant(self.kind, number, self.lanes)

    def match(self, other: Any) -> tuple[Value, Value]:
        """This and another value or number, with the same number of lanes."""
        other = other if isinstance(other, Value) else self.like(other)
        lanes = max(self.lanes, other.lanes)
        return self.broadcast(lanes), other.broadcast(lanes)

    def compare(self, how: str, other: Any) -> Value:
        a, b = self.match(other)
        return self.code.emit("i1", a.lanes, f"{how} {a}, {b.name}")

    def select(self, yes: Any, no: Any) -> Value:
        if isinstance(yes, Value):
            yes, no = yes.match(no)
        else:
            no, yes = no.match(yes)
        lanes = max(self.lanes, yes.lanes)
        operands = ", ".join(str(value.broadcast(lanes)) for value in (self, yes, no))
        return self.code.emit(yes.kind, lanes, f"select {operands}")

    def at_most(self, limit: Any) -> Value:
        return (self > limit).select(limit, self)

    def at_least(self, limit: Any) -> Value:
        return (self < limit).select(limit, self)

    def broadcast(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        vector = self
        if not self.lanes:
            vector = self.code.emit(self.kind, 1, f"insertelement <1 x {self.kind}> poison, {self}, i32 0")
        return vector.shuffle(vector, [0] * lanes)

    def shuffle(self, other: Value, order: Sequence[int]) -> Value:
        places = self.code.vector("i32", order)
        return self.code.emit(self.kind, len(order), f"shufflevector {self}, {other}, {places}")

    def __getitem__(self, lane: Value | int) -> Value:
        return self.code.emit(self.kind, 0, f"extractelement {self}, {self.code.index(lane)}")

    def with_lane(self, lane: Value | int, value: Value) -> Value:
        return self.code.emit(self.kind, self.lanes, f"insertelement {self}, {value}, {self.code.index(lane)}")

    def to(self, kind: str) -> Value:
        """The same number as another kind."""
        if kind == self.kind:
            return self
        result = Value(self.code, kind, self.lanes, "")
        return self.code.emit(kind, self.lanes, f"{self._conversion(result)} {self} to {result.type}")

    def _conversion(self, result: Value) -> str:
        is_wider = BITS[result.kind] > BITS[self.kind]
        if self.is_float and result.is_float:
            return "fpext" if is_wider else "fptrunc"
        if self.is_float or result.is_float:
            return "fptosi" if self.is_float else "sitofp"
        if not is_wider:
            return "trunc"
        return "zext" if self.kind == "i1" else "sext"

    def view(self, kind: str = "") -> Value:
        """The same bits as another kind: by default, as integers."""
        result = Value(self.code, kind or f"i{BITS[self.kind]}", self.lanes, "")
        return self.code.emit(result.kind, self.lanes, f"bitcast {self} to {result.type}")

    @property
    def suffix(self) -> str:
        """The type, as the names of intrinsics spell it."""
        scalar = f"f{BITS[self.kind]}" if self.is_float else self.kind
        return f"v{self.lanes}{scalar}" if self.lanes else scalar

    def call(self, intrinsic: str, *others: Any) -> Value:
        """An LLVM intrinsic whose arguments and result all have this type."""
        arguments = [self.match(other)[1] for other in others]
        return self.code.call(f"llvm.{intrinsic}.{self.suffix}", self.kind, self.lanes, self, *arguments)

    def bitmask(self) -> Value:
        """A vector of truths as the bits of one integer."""
        bits = self.code.emit(f"i{self.lanes}", 0, f"bitcast {self} to i{self.lanes}")
        return self.code.emit("i64", 0, f"zext {bits} to i64")

    def any(self) -> Value:
        return self.bitmask() != 0

    def lowest_set_bit(self) -> Value:
        """Of a 64-bit integer. It is 64 for 0."""
        return self.code.call("llvm.cttz.i64", "i64", 0, self, "i1 false")


class Pointer:
    def __init__(self, address: Value, kind: str) -> None:
        self.address = address
        self.kind = kind
        self.code = address.code

    def __str__(self) -> str:
        return str(self.address)

    def __add__(self, offset: Value | int) -> Pointer:
        text = f"getelementptr {self.kind}, {self}, {self.code.index(offset)}"
        return Pointer(self.code.emit("ptr", 0, text), self.kind)

    def __getitem__(self, offset: Value | int) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        (self + offset).store(value)

    @property
    def is_given(self) -> Value:
        return self.code.emit("i1", 0, f"icmp ne {self}, null")

    def load(self, lanes: int = 0, mask: Value | None = None) -> Value:
        zero = self.code.constant(self.kind, 0, lanes)
        if mask is None:
            return self.code.emit(self.kind, lanes, f"load {zero.type}, {self}, align 1")
        return self.code.call(f"llvm.masked.load.{zero.suffix}.p0", self.kind, lanes, self, "i32 1", mask, zero)

    def store(self, value: Value, mask: Value | None = None) -> None:
        if mask is None:
            self.code.lines.append(f"store {value}, {self}, align 1")
        else:
            self.code.call(f"llvm.masked.store.{value.suffix}.p0", "void", 0, value, self, "i32 1", mask)

    def prefetch(self) -> None:
        self.code.call("llvm.prefetch.p0", "void", 0, self, "i32 0", "i32 3", "i32 1")


class Variable:
    """A value that loops and branches may replace."""

    def __init__(self, first: Value) -> None:
        self.place = first.code.array(first.kind, max(1, first.lanes))
        self.lanes = first.lanes
        self.set(first)

    def get(self) -> Value:
        return self.place.load(self.lanes)

    def set(self, value: Value) -> None:
        self.place.store(value)


class Code:
    """Owns the text of one function, which takes some pointers and then some 64-bit integers."""

    def __init__(self, target: Target, pointers: Sequence[str], integers: int = 0) -> None:
        self.target = target
        self.pointers = [Pointer(Value(self, "ptr", 0, f"%p{k}"), kind) for k, kind in enumerate(pointers)]
        self.integers = [Value(self, "i64", 0, f"%n{k}") for k in range(integers)]
        self.lines: list[str] = []
        self.callees: dict[str, int] = {}  # the names and addresses of our own functions that this one calls
        self._stack: list[str] = []
        self._declared: dict[str, str] = {}
        self._numbers = count()

    def __str__(self) -> str:
        parameters = ", ".join(map(str, [*self.pointers, *self.integers]))
        head = f'define void @kernel({parameters}) nounwind "min-legal-vector-width"="512" {{'
        return "\n".join([*self._declared.values(), head, *self._stack, *self.lines, "ret void", "}"])

    def emit(self, kind: str, lanes: int, instruction: str) -> Value:
        result = Value(self, kind, lanes, f"%v{next(self._numbers)}")
        self.lines.append(instruction if kind == "void" else f"{result.name} = {instruction}")
        return result

    def constant(self, kind: str, number: float, lanes: int = 0) -> Value:
        if kind in ("float", "double"):  # LLVM spells both as doubles, exactly
            if kind == "float":
                number = ctypes.c_float(number).value  # infinite if it is too large
            text = "0x" + struct.pack(">d", number).hex()
        else:
            text = str(int(number))
        return Value(self, kind, lanes, f"splat ({kind} {text})" if lanes else text)

    def vector(self, kind: str, numbers: Sequence[int]) -> Value:
        return Value(self, kind, len(numbers), "<" + ", ".join(f"{kind} {number}" for number in numbers) + ">")

    def index(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else self.constant("i64", number)

    def first_lanes(self, wanted: Value, lanes: int) -> Value:
        """A mask of the first `wanted` lanes."""
        return self.vector("i32", range(lanes)) < wanted.at_most(lanes).at_least(0).to("i32")

    def array(self, kind: str, size: int) -> Pointer:
        name = f"%v{next(self._numbers)}"
        self._stack.append(f"{name} = alloca [{size} x {kind}], align 64")
        return Pointer(Value(self, "ptr", 0, name), kind)

    def opaque(self, value: Value) -> Value:
        """The same value, hidden from the optimiser."""
        return self.emit(value.kind, value.lanes, f"load volatile {value.type}, {Variable(value).place}")

    def pointer(self, address: Value, kind: str) -> Pointer:
        return Pointer(self.emit("ptr", 0, f"inttoptr {address} to ptr"), kind)

    def call(self, function: str, kind: str, lanes: int, *arguments: Any) -> Value:
        result = Value(self, kind, lanes, "").type
        types = (a.type if isinstance(a, Value) else str(a).split()[0] for a in arguments)
        self._declared[function] = f"declare {result} @{function}({', '.join(types)})"
        return self.emit(kind, lanes, f"call {result} @{function}({', '.join(map(str, arguments))})")

    def call_compiled(self, name: str, address: int, *arguments: Any) -> None:
        """Call another compiled function. Only the linker sees its address, so the text is the same in any process."""
        self.callees[name] = address
        self.call(name, "void", 0, *arguments)

    @contextmanager
    def when(self, condition: Value, rare: bool = False) -> Iterator[None]:
        label = next(self._numbers)
        condition = condition.call("expect", 0) if rare else condition
        self.lines += [f"br {condition}, label %then{label}, label %after{label}", f"then{label}:"]
        yield
        self.lines += [f"br label %after{label}", f"after{label}:"]

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        label = next(self._numbers)
        self.lines += [f"br label %test{label}", f"test{label}:"]
        with self.when(condition()):
            yield
            self.lines += [f"br label %test{label}", f"never{label}:"]

    def range(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """A loop in the kernel: the body of a Python `for` over it runs once, to write it."""
        counter = Variable(self.index(start))
        with self.repeat(lambda: counter.get() < stop):
            yield counter.get()
            counter.set(counter.get() + step)

    def true_lanes(self, mask: Value) -> Iterator[Value]:
        """A loop over the lanes that are true."""
        return self.set_bits(mask.bitmask())

    def set_bits(self, bits: Value) -> Iterator[Value]:
        """A loop over the numbers of the bits that are set."""
        left = Variable(bits)
        with self.repeat(lambda: left.get() != 0):
            yield left.get().lowest_set_bit()
            left.set(left.get() & (left.get() - 1))

    def whole_or_masked(self, wanted: Value, lanes: int) -> Iterator[Value | None]:
        """A branch for a whole vector and one with a mask, since masks are slow on many processors."""
        with self.when(wanted >= lanes):
            yield None
        with self.when(wanted < lanes, rare=True):
            yield self.first_lanes(wanted, lanes)
