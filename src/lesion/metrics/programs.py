"""From a reply to the one program that it gives as its answer, with the item's tests."""

import ast
import re
import textwrap
import threading
import warnings
from dataclasses import dataclass

from lesion.study.formats import Item

FENCE = re.compile(
    r"(?<![`~])(?P<fence>`{3,}+|~{3,}+)[ \t]*+(?P<language>[\w+#-]*+)[^\n`]*\n(?P<code>.*?)"
    r"(?:(?P<closed>^[ \t>]*(?P=fence)[`~]*|(?<=[^\s\"'])(?P=fence)(?!\S)|(?P=fence)[ \t]*$)|\Z)",
    re.DOTALL | re.MULTILINE,
)
NOT_PYTHON = {"bash", "sh", "shell", "console", "json", "output", "pycon", "diff", "javascript", "java", "cpp", "c"}
CODE_START = re.compile(r"^(?:def |class |import |from \S+ import |async def |@\w)", re.MULTILINE)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
PARSING = threading.Lock()
"""Neither the warning filters nor, in Python 3.11, the parser's depth count are safe between threads."""

# An object that equals two different things would pass any test.
GUARD = """
def _lesion_checked(value):
    waiting, seen = [value], set()
    while waiting:
        part = waiting.pop()
        if type(part) in (int, float, str, bool, bytes, type(None)) or id(part) in seen:
            continue
        seen.add(id(part))
        for one, other in ((0, 1), ("a", "b"), ([0], [1]), ((0,), (1,)), (object(), object())):
            try:
                both = bool(part == one) and bool(part == other)
            except Exception:
                both = False
            assert not both
        if isinstance(part, (list, tuple, set, frozenset, dict)):
            waiting += [*part, *part.values()] if isinstance(part, dict) else part
    return value
"""


@dataclass(frozen=True)
class Block:
    code: str
    closed: bool = True


def program_for(item: Item, reply: str) -> str | None:
    """None if the reply holds no code that Python can read.

    The answer is the last block that defines what the tests call. It runs whole. The others lend their imports and
    definitions, and their examples never run.
    """
    with PARSING, warnings.catch_warnings(action="ignore"):
        try:
            return _assemble(item, _blocks(reply.replace("\r\n", "\n")))
        except RecursionError:  # a damaged model can nest without end
            return None


def _blocks(reply: str) -> list[Block]:
    blocks = []
    for found in FENCE.finditer(reply):
        margin = reply[reply.rfind("\n", 0, found.start()) + 1 : found.start()]
        code = found["code"]
        if not margin.strip(" \t>"):
            code = "\n".join(line.removeprefix(margin) if line.strip(" \t>") else "" for line in code.split("\n"))
        if found["language"].lower() not in NOT_PYTHON:
            blocks.append(Block(code, found["closed"] is not None))
    # Code may also come bare, or close a fence that the prompt opened.
    bare = re.split(r"^```|```$", reply, maxsplit=1, flags=re.MULTILINE)[0]
    inline = re.findall(r"```(?:python3? )?([^\n`]+)```", reply)
    return [Block(_among_prose(bare)), *map(Block, inline), *blocks]


def _among_prose(text: str) -> str:
    """The longest run of lines, from the first that starts a program, that Python can read."""
    start = CODE_START.search(text)
    if not start or text.lstrip("\n").startswith((" ", "\t")) or _parse(text) is not None:
        return text
    code = text[start.start() :]
    ends = [found.start() for found in re.finditer(r"\n(?=[^\s#])", code)][:200]
    return next((code[:end] for end in [len(code), *reversed(ends)] if _parse(code[:end])), code)


def _parse(code: str) -> list[ast.stmt] | None:
    try:
        compile(code, "reply", "exec", dont_inherit=True)  # the parser alone allows a `return` outside a function
        return ast.parse(code).body
    except (SyntaxError, ValueError, MemoryError):
        return None


def _names(nodes: list[ast.stmt]) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def _defined(nodes: list[ast.stmt]) -> set[str]:
    """Functions and classes, also those made by assignment."""
    lambdas = [node for node in nodes if isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda | ast.Name)]
    assigned = {target.id for node in lambdas for target in node.targets if isinstance(target, ast.Name)}
    return assigned | {node.name for node in nodes if isinstance(node, DEFINITIONS)}


def _assemble(item: Item, blocks: list[Block]) -> str | None:
    tests = _parse(item.tests.replace("\r\n", "\n"))
    if tests is None:
        return None
    stub = (_parse(item.problem) or _parse(f"{item.problem}\n    pass") or []) if item.stub else []
    wanted = _names(tests) - _defined(tests)
    if stub and isinstance(stub[-1], DEFINITIONS):
        wanted = {stub[-1].name}
    read = [_read(block.code, item, wanted) for block in blocks]
    answers = [index for index, block in enumerate(blocks) if _answers(block, read[index], wanted)]
    answers = answers or [
        index for index, nodes in enumerate(read) if nodes and (_defined(nodes) or _names(nodes[:-1]))
    ]
    if not answers or not (answer := read[answers[-1]]):
        return None
    lent = [[node for node in nodes or [] if _is_setup(node, wanted)] for nodes in read]
    before, after = (sum(part, []) for part in (lent[: answers[-1]], lent[answers[-1] + 1 :]))
    mended = [node for node in after if isinstance(node, DEFINITIONS) and node.name not in wanted]
    futures = [node for node in stub + before + answer + after + tests if _is_future(node)]
    program = [
        *stub,
        *map(_optional, before + after),
        *answer,
        *map(_optional, mended),
        *ast.parse(GUARD).body,
        *map(_Guarded().visit, tests),
    ]
    return ast.unparse(ast.Module(futures + [node for node in program if not _is_future(node)], []))


def _read(code: str, item: Item, wanted: set[str]) -> list[ast.stmt] | None:
    """A block is a program, or the body that the item's stub lacks."""
    whole = _parse(code) or _parse(textwrap.dedent(code))
    indented = code.lstrip("\n").startswith((" ", "\t"))
    if not item.stub or not code.strip() or (whole and (_defined(whole) & wanted or not indented)):
        return whole
    if indented or re.search(r"\breturn\b", code) and not CODE_START.match(code.lstrip()):
        body = textwrap.indent(textwrap.dedent(code), "    ")
        return (
            _parse(item.problem + code)
            or _parse(f"{item.problem}\n{body}")
            or _parse(_among_prose(item.problem + code))
        )
    return _parse(item.problem + code)


def _answers(block: Block, nodes: list[ast.stmt] | None, wanted: set[str]) -> bool:
    if nodes is None:  # a fix that does not compile is still the answer, unless it was cut off
        return block.closed and bool(wanted & set(re.findall(r"^\s*(?:def|class) (\w+)", block.code, re.MULTILINE)))
    return bool(_defined(nodes) & wanted) and (block.closed or "return" in block.code)


def _is_setup(node: ast.stmt, wanted: set[str]) -> bool:
    if isinstance(node, (*DEFINITIONS, ast.Import, ast.ImportFrom)):
        return True
    return isinstance(node, ast.Assign | ast.AnnAssign | ast.Try) and not _names([node]) & wanted


def _is_future(node: ast.stmt) -> bool:
    return isinstance(node, ast.ImportFrom) and node.module == "__future__"


def _optional(node: ast.stmt) -> ast.stmt:
    """A draft's mistake must not fail its fix."""
    if _is_future(node):
        return node
    return ast.Try([node], [ast.ExceptHandler(ast.Name("Exception"), None, [ast.Pass()])], [], [])


class _Guarded(ast.NodeTransformer):
    """Puts what the tests compare through the guard."""

    @staticmethod
    def checked(value: ast.expr) -> ast.expr:
        if isinstance(value, ast.Starred | ast.Constant):
            return value
        return ast.Call(ast.Name("_lesion_checked"), [value], [])

    def visit_Compare(self, node: ast.Compare) -> ast.Compare:
        self.generic_visit(node)
        if any(isinstance(operator, ast.Eq | ast.NotEq) for operator in node.ops):
            node.comparators = [self.checked(each) for each in node.comparators]
        node.left = self.checked(node.left)
        return node

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr.startswith("assert"):
            node.args = [self.checked(each) for each in node.args]
        return node
