"""The rules file of a review: the run's --rules, plus the rules added or disabled during the review."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from holo.errors import InputError
from holo.io.output_directory import write_atomically
from holo.review.labels import UndoCallback
from holo.review.revisions import ConflictError
from holo.review.run_directory import RunDirectory
from holo.rules.parser import parse_rules, read_rules
from holo.rules.report import RuleEntry, parse_rule_entries
from holo.rules.rule import RuleSet

_HEADER = "# Written by holo review. It stands in for the rules files that the run was given."
_DISABLED_PREFIX = "# switched off: "
_RESTORED_EVIDENCE = "can be learned again when you retrain"


class RuleFile:
    """Reads and writes review_rules.txt, which is created on the first change."""

    def __init__(self, run_directory: RunDirectory, column_names: Sequence[str]) -> None:
        self._column_names = column_names

        def is_review_file(path: Path) -> bool:
            if not path.read_bytes().startswith(_HEADER.encode()):
                return False
            with suppress(InputError):  # the file may belong to an earlier run on another table
                read_rules(path, column_names)
                return True
            return run_directory.is_run_input(path)

        self.path = run_directory.find_available_path("review_rules.txt", is_review_file)
        rule_paths = (Path(path) for path in run_directory.replay.options.get("--rules", []))
        self._external_paths = [path for path in rule_paths if path != self.path.resolve()]
        self._run_rules_text = run_directory.get_file_path("rules.txt").read_text(encoding="utf-8")
        if self._external_paths and self.path.exists():
            self._write_lines(*self._read_lines())  # merge in external rules that the file lacks

    @property
    def is_modified(self) -> bool:
        """Whether the enabled rules differ from the external ones, so that the next run needs the file."""
        return self.path.exists() and set(self._read_lines()[0]) != set(
            self._read_external_rules().to_lines()
        )

    def list_rules(self) -> list[dict[str, Any]]:
        """Return the learned, given and disabled rules, sorted by standing and text."""
        enabled, disabled = self._read_lines()
        run_entries = parse_rule_entries(self._run_rules_text, self._column_names)
        entries = {
            entry.text: _describe_rule(entry, True) for entry in run_entries if entry.standing == "learned"
        }
        # A dependency that was off during the run stays listed after it is switched on again.
        entries |= {
            entry.text: _describe_rule(entry, True) | {"standing": "learned", "evidence": _RESTORED_EVIDENCE}
            for entry in run_entries
            if entry.standing == "off"
        }
        disabled_entries = [self._parse_line(line) for line in disabled]
        for entry in map(self._parse_line, enabled):
            learned_evidence = (
                entries.get(entry.text, {}).get("evidence", "").removeprefix(_RESTORED_EVIDENCE)
            )
            if entry.standing != "off":
                entries[entry.text] = _describe_rule(entry, True) | {"evidence": learned_evidence}
            elif all(entry.dependency != disabled_entry.dependency for disabled_entry in disabled_entries):
                entries[entry.text] = _describe_rule(entry, False) | {
                    "standing": "learned",
                    "evidence": learned_evidence,
                }
        entries |= {entry.text: _describe_rule(entry, False) for entry in disabled_entries}
        external_texts = {self._parse_line(line).text for line in self._read_external_rules().to_lines()}
        return [
            entry | {"is_deletable": entry["standing"] == "given" and entry["text"] not in external_texts}
            for entry in sorted(entries.values(), key=lambda entry: (entry["standing"], entry["text"]))
        ]

    def toggle_rule(self, text: str, on: bool) -> UndoCallback:
        """Enable or disable a rule. A disabled dependency gets an `off` line, so it is not learned again."""
        (enabled, disabled), rule = self._read_lines(), self._parse_line(text)
        lines = [line for line in (*enabled, *disabled) if self._parse_line(line).text == rule.text]
        lines = [line for line in lines if self._parse_line(line).standing != "off"]
        is_unconditional = rule.dependency and not rule.dependency.is_conditional
        off_lines = (
            RuleSet(disabled_dependencies=(rule.dependency,)).to_lines()
            if rule.dependency and is_unconditional
            else []
        )
        if on:
            return self._write_lines(
                _exclude_lines(enabled, off_lines) + lines, _exclude_lines(disabled, lines)
            )
        return self._write_lines(_exclude_lines(enabled, lines) + off_lines, disabled + lines)

    def add_rule(self, text: str) -> UndoCallback:
        added, (enabled, disabled) = parse_rules(text, self._column_names, "The rule"), self._read_lines()
        if not added.to_lines():
            raise InputError("Type a rule, such as: zip -> city")
        off_lines = RuleSet(
            disabled_dependencies=tuple(rule.dependency for rule in added.rules if rule.dependency)
        ).to_lines()
        return self._write_lines(
            _exclude_lines(enabled, off_lines) + added.to_lines(), _exclude_lines(disabled, added.to_lines())
        )

    def delete_rule(self, text: str) -> UndoCallback:
        """Remove a rule and its `off` line from the file. A rule of an external file can only be disabled."""
        if not any(entry["text"] == text and entry["is_deletable"] for entry in self.list_rules()):
            raise InputError(f"The rule {text!r} is not in {self.path.name}. Switch it off instead.")
        enabled, disabled = (
            [line for line in lines if self._parse_line(line).text != text] for lines in self._read_lines()
        )
        return self._write_lines(enabled, disabled)

    def _read_external_rules(self) -> RuleSet:
        return RuleSet.from_rule_sets([read_rules(path, self._column_names) for path in self._external_paths])

    def _parse_line(self, line: str) -> RuleEntry:
        for entry in parse_rule_entries(line, self._column_names):
            return entry
        raise InputError(f"{line!r} is not a rule. Reload the page.")

    def _read_lines(self) -> tuple[list[str], list[str]]:
        """Return the enabled and the disabled rule lines."""
        content = self._read_content()
        review_rules = [read_rules(self.path, self._column_names)] if content else []
        lines = content.decode().split("\n")
        disabled = [
            line.removeprefix(_DISABLED_PREFIX).strip() for line in lines if line.startswith(_DISABLED_PREFIX)
        ]
        all_rules = RuleSet.from_rule_sets([self._read_external_rules(), *review_rules])
        return _exclude_lines(all_rules.to_lines(), disabled), disabled

    def _write_lines(self, enabled: list[str], disabled: list[str]) -> UndoCallback:
        lines = dict.fromkeys([_HEADER, *enabled, *(_DISABLED_PREFIX + line for line in disabled)])
        old_content, new_content = (
            self._read_content() or _encode_lines([_HEADER, *self._read_lines()[0]]),
            _encode_lines(lines),
        )
        write_atomically(self.path, new_content)

        def restore_content() -> None:
            if self._read_content() != new_content:
                raise ConflictError("Cannot undo: the rules have changed since. Toggle the rule again.")
            write_atomically(self.path, old_content)

        return restore_content

    def _read_content(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""


def _describe_rule(entry: RuleEntry, on: bool) -> dict[str, Any]:
    return {"text": entry.text, "standing": entry.standing, "evidence": entry.evidence, "on": on}


def _exclude_lines(lines: list[str], excluded: list[str]) -> list[str]:
    return [line for line in lines if line not in excluded]


def _encode_lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
