"""What a template's present build needs of placement, of its worker and of the snapshotter."""

from datetime import timedelta

from sandlot_shared.domain.placement import Demand, Origin, Reservation
from sandlot_shared.domain.recipes import reserved_size
from sandlot_shared.domain.template.state import Template, family_of, options_of
from sandlot_shared.protocol.messages import Order, Phase, Start, dismissal
from sandlot_shared.protocol.transfers import Transfer


def demand_of(template: Template) -> Demand | None:
    build = template.waiting
    if build is None or (recipe := options_of(build).recipe) is None:
        return None
    layer = build.origin
    return Demand(
        target_id=template.id,
        operation_id=build.id,
        tenant_id=template.tenant_id,
        size=reserved_size(recipe, options_of(build).size),
        requested_at=build.requested_at,
        deadline=(build.requeued_at or build.requested_at) + timedelta(seconds=recipe.timeout_s),
        origin=Origin(layer.id, layer.worker_id, layer.capture, memory=False) if layer else None,
        traceparent=build.traceparent,
    )


def reservation_of(template: Template) -> Reservation | None:
    if (vm := template.running_vm) is None:
        return None
    options = options_of(template.operations[0])
    return Reservation(
        template.tenant_id, vm.worker_id, reserved_size(options.recipe, options.size)
    )


def order_for(template: Template) -> Order | None:
    """For `template.vm`. Once its build has ended, the order is to destroy it."""
    if (vm := template.vm) is None:
        return None
    if template.running_vm is None:
        return dismissal(vm.id, vm.epoch, vm.order_version)
    build = template.operations[0]
    options, origin = options_of(build), build.origin
    is_starting = build.stage in ("worker", "fetch")
    start = Start(
        layer_id=origin.id if origin else None,
        memory=origin is None,
        recipe=options.recipe,
        is_create=True,
        new_identity=True,
    )
    return Order(
        sandbox_id=vm.id,
        epoch=vm.epoch,
        version=vm.order_version,
        goal=Phase.RUNNING,
        size=options.size,
        tenant_id=template.tenant_id,
        instance=build.id,
        start=start if is_starting else None,
        capture=None if is_starting else build.layer_id,
        last_stored=(origin.instance, origin.id) if origin and not is_starting else None,
        network=options.network,
        operation_id=build.id,
        traceparent=build.traceparent,
    )


def transfer_for(template: Template) -> Transfer | None:
    build, vm = template.active, template.running_vm
    if build is None or vm is None or build.stage not in ("store", "fetch"):
        return None
    origin = build.origin if build.stage == "fetch" else None
    return Transfer(
        direction="fetch" if origin else "store",
        sandbox_id=vm.id,
        operation_id=build.id,
        tenant_id=template.tenant_id,
        family=family_of(build),
        layer_id=origin.id if origin else build.layer_id,
        parent_id=build.origin.id if build.origin and not origin else None,
        memory=origin is None,
        traceparent=build.traceparent,
    )
