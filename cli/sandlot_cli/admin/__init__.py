"""`sandlot admin`: the operators' commands. Most call the operators' API; see `client`."""

from cyclopts import App

from sandlot_cli.admin import (
    deployment,
    erasure,
    fleet,
    history,
    hosts,
    keys,
    kubernetes,
    regions,
    tenancy,
)

app = App(name="admin", help="Manage tenants, keys, workers and deployments.")
app.command(tenancy.tenant)
app.command(hosts.app)
app.command(keys.key)
app.command(keys.operator_key)
app.command(fleet.list_workers, name="workers")
app.command(fleet.invite)
app.command(fleet.drain)
app.command(fleet.forget)
app.command(fleet.revoke)
app.command(regions.app)
app.command(history.usage)
app.command(history.events)
app.command(history.rebuild_projections)
app.command(deployment.bootstrap)
app.command(deployment.migrate)
app.command(deployment.rotate_key)
app.command(deployment.discard_secrets)
app.command(deployment.encryption_status)
app.command(kubernetes.app)
tenancy.tenant.command(history.stream)
tenancy.tenant.command(history.revoke_stream)
tenancy.tenant.command(erasure.remove_tenant, name="rm")
tenancy.tenant.command(erasure.list_erasures, name="erasures")
