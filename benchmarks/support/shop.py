"""A service with tenants: real routers, a scripted worker, and a client for each key."""

import base64
import json
import urllib.error
import urllib.request
from datetime import UTC, datetime, timedelta

import yaml

from benchmarks.support.fleet import Fleet
from benchmarks.support.processes import ZIMAGE, wait_for
from benchmarks.support.rig import GENERATIONS, Call, Rig, bearer
from zimage_router.database.engine import open_engine

OPERATOR = "operator"
ENDED = ("succeeded", "failed", "cancelled")
# Usage defaults to the current month, which can change during a run.
WHOLE_RUN = f"start={datetime.now(UTC) - timedelta(days=1):%Y-%m-%d}"


def secret_of(name):
    return "whsec_" + base64.b64encode(name.encode().ljust(32, b".")).decode()


def fetch(url):
    """The status and the body, without a key."""
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


class Customer:
    def __init__(self, router, name, key=None):
        self.router, self.name, self.key = router, name, key or f"key-of-{name}"

    def start(self, method, path, body=None, **headers):
        body = json.dumps(body) if isinstance(body, dict) else body
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return Call(self.router, method, path, body, bearer(self.key) | named)

    def send(self, method, path, body=None, **headers):
        return self.start(method, path, body, **headers).reply()

    def get(self, path):
        reply = self.send("GET", path)
        assert reply.status == 200, reply.content
        return reply.json

    def generate(self, prompt="a cat", **fields):
        return self.send("POST", GENERATIONS, {"prompt": prompt, **fields})

    def submit(self, prompt="a cat", **fields):
        reply = self.send("POST", "/v1/jobs", {"prompt": prompt, **fields})
        assert reply.status == 202, reply.content
        return reply.json

    def job(self, job):
        return self.get(f"/v1/jobs/{job['id']}")

    def ended(self, job):
        def has_ended():
            reply = self.send("GET", f"/v1/jobs/{job['id']}")
            return reply.status != 503 and reply.json["status"] in ENDED and reply.json

        return wait_for(has_ended)

    def images_used(self):
        return sum(row["images"] for row in self.get(f"/v1/usage?{WHOLE_RUN}")["data"])

    def upload(self, name, file):
        return self.send("PUT", f"/v1/loras/{name}", file, content_type="application/octet-stream")

    def loras(self):
        return [entry["name"] for entry in self.get("/v1/loras")["data"]]


class Admin(Customer):
    """For a router with `admin_keys="key-of-admin"`."""

    def __init__(self, router):
        super().__init__(router, "admin")

    def sign_up(self, name, **fields):
        reply = self.send("PUT", f"/v1/tenants/{name}", fields)
        assert reply.status == 200, reply.content
        return Customer(self.router, name, self.send("POST", f"/v1/tenants/{name}/keys").json["key"])

    def erased(self, name):
        def has_ended():
            tenant = self.send("GET", f"/v1/tenants/{name}").json
            return tenant.get("status") == "erased" and tenant["erasure"]

        return wait_for(has_ended)


class Shop(Rig):
    def write_tenants(self, **tenants):
        """Each tenant gets the key `key-of-NAME`."""
        document = {name: {"keys": [f"key-of-{name}"], **fields} for name, fields in tenants.items()}
        (self.folder / "new.yaml").write_text(yaml.safe_dump(document))
        (self.folder / "new.yaml").replace(self.folder / "tenants.yaml")

    def routers(self, count, workers, command=(*ZIMAGE, "router"), **settings):
        """They start together, so they also migrate the database together."""
        settings = {
            "worker_urls": ",".join(worker.url for worker in workers),
            "tenants_file": self.folder / "tenants.yaml",
            "api_keys": f"key-of-{OPERATOR}",
            "XDG_DATA_HOME": self.folder,  # where usage waits while PostgreSQL is down
            **settings,
        }
        others = [self.start(command, **settings) for _ in range(count - 1)]
        routers = [self.router(workers, command, **settings), *others]
        for router in others:
            router.wait_until_ready()
            wait_for(lambda: router.metric("zimage_router_ready_workers") == len(workers))  # noqa: B023
        return routers

    def pausing_worker(self, **settings):
        module = "benchmarks.support.pausing_worker"
        return Fleet.workers(self, 1, module, SCRIPT_FOLDER=self.folder, **settings)[0]

    def seeds(self, prompt):
        return sorted(seed for _, seed, _ in self.drawn(prompt))


def sql(url, statement):
    """The rows, if the statement gives any."""
    engine = open_engine(url)
    try:
        with engine.begin() as connection:
            result = connection.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None
    finally:
        engine.dispose()


def rows_in(url, table):
    return sql(url, f"SELECT count(*) FROM zimage_{table}")[0][0]
