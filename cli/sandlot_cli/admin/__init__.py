"""`sandlot admin`: works on the database itself, so it needs no running api."""

from cyclopts import App

from sandlot_cli.admin import deployment, fleet, history, hosts, kubernetes, tenancy

app = App(name="admin", help="Manage tenants, keys, workers and deployments.")
app.command(tenancy.tenant)
app.command(hosts.app)
app.command(tenancy.key)
app.command(fleet.list_workers, name="workers")
app.command(fleet.invite)
app.command(fleet.drain)
app.command(fleet.forget)
app.command(history.usage)
app.command(history.rebuild_projections)
app.command(deployment.bootstrap)
app.command(deployment.migrate)
app.command(deployment.rotate_key)
app.command(kubernetes.app)
tenancy.tenant.command(history.stream)
