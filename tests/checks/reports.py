"""Read what the two commands print with --json."""

import json


class Report(dict):
    def __init__(self, done):
        assert done.stdout, done.stderr
        super().__init__(json.loads(done.stdout))
        self.checks = {check["name"]: check for check in self["checks"]}
        assert done.returncode == (0 if self["passed"] else 1), done.stderr
        assert self["passed"] == (not self.named("fail"))
        assert all(
            check["remedy"] for check in self["checks"] if check["status"] in ("warn", "fail")
        )

    def named(self, status):
        return [name for name, check in self.checks.items() if check["status"] == status]

    def expect(self, name, status, message, remedy="", hosts=None):
        check = self.checks[name]
        assert check["status"] == status, check
        assert message in check["message"] and remedy in check["remedy"], check
        assert hosts in (None, check["hosts"]), check
