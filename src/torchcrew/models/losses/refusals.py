"""The losses that no weighing makes right. All ranks hold all accounts, so all raise."""

from torchcrew.errors import UsageError
from torchcrew.models.consistency.findings import are_checks_on
from torchcrew.models.losses import totals
from torchcrew.models.losses.accounts import INSIDE_CURVE, LossAccount


def refuse_unweighable(accounts: list[LossAccount]) -> None:
    _refuse_ambiguous_sums(accounts)
    _refuse_statistics(accounts)
    _refuse_unlike_formulas(accounts)


def _refuse_ambiguous_sums(accounts: list[LossAccount]) -> None:
    if any(row.is_ambiguous for each in accounts for row in each.rows):
        raise UsageError(
            "This loss is a sum with a weight for each element, and nothing shows whether the "
            "weights make a mean of it, so it may be right to add the ranks' gradients up or to "
            "average them. For a sum, multiply it by torchcrew.get_world_size(). For a mean, "
            "divide last, as in (values * weights).sum() / weights.sum()"
        )


def _refuse_statistics(accounts: list[LossAccount]) -> None:
    names = [row.statistic for each in accounts for row in each.rows if row.statistic]
    if any(each.statistics for each in accounts):
        taken = [each.statistics for each in accounts if each.samples > 1]
        seen = [{value for _, witness in each for value in witness} for each in taken]
        alike = set.intersection(*seen) if seen else set()
        names += sorted(name for each in taken for name, own in each if alike.isdisjoint(own))
    if names and are_checks_on():
        raise UsageError(
            f"This loss takes the {names[0]} across the batch, and each rank sees only its own "
            f"samples. {totals.REMEDY}. To keep it within each rank, set TORCHCREW_CHECKS=0"
        )


def _refuse_unlike_formulas(accounts: list[LossAccount]) -> None:
    formulas = [[row.formula for row in each.rows if row.formula] for each in accounts]
    if any(each != formulas[0] for each in formulas):
        raise totals.not_joinable("its form or its constants differ between the ranks")
    if any(INSIDE_CURVE in each for each in formulas):
        raise totals.not_joinable("it is inside a function of a value that cannot be followed")
