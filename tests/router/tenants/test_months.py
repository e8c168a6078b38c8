"""A monthly limit starts again at midnight UTC, for the router that counted and for a new one."""

from datetime import UTC, datetime

import pytest

from zimage_core.errors import QuotaExceeded
from zimage_router.database.connection import Database
from zimage_router.schemas.tenant import Tenant
from zimage_router.schemas.usage import DAY, Entry, Used, day_of, new_row_id
from zimage_router.settings import RouterSettings
from zimage_router.tenants.ledger import Ledger
from zimage_router.tenants.quotas import MonthlyQuota


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize(
    ("first", "days"), [("2027-01-01", 31), ("2027-03-01", 28), ("2028-03-01", 29), ("2027-05-01", 30)]
)
async def test_a_month_has_its_own_days_and_no_others(database_url, tmp_path, stored, first, days):
    midnight = datetime.fromisoformat(first).replace(tzinfo=UTC).timestamp()
    tenant = Tenant(name=f"{first}-{stored}".lower(), keys=(), imagesPerMonth=5)
    if database := Database(database_url) if stored else None:
        await database.follow()
    ledger = Ledger(RouterSettings(database_url=database_url, data_dir=tmp_path), database)
    quota = MonthlyQuota(ledger, database)

    async def deliver(images, at):
        ledger.now = lambda: at
        await quota.charge(tenant, images)
        entry = Entry(new_row_id(at), tenant.name, at, day_of(at), ledger.writer, images=images)
        await ledger.record(entry._replace(status="succeeded"), Used(images))

    await deliver(5, at=midnight - days * DAY - 1)
    await deliver(3, at=midnight - days * DAY)
    await deliver(2, at=midnight - 10)
    with pytest.raises(QuotaExceeded, match=f"is reached. It resets on {first}") as refused:
        await quota.charge(tenant, 1)
    assert refused.value.retry_after == 10

    await deliver(4, at=midnight)
    assert await quota.used(tenant) == await MonthlyQuota(ledger, database).used(tenant) == 4
