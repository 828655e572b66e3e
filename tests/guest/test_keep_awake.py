import asyncio

from sandlot_shared.protocol import calls


async def test_the_wait_ends_with_the_last_command_that_keeps_awake(own_guest):
    guest = own_guest
    await guest.start("sleep 1000")
    await guest.ask(calls.StartCommand("missing", "", argv=["no-such-program"], keep_awake=True))
    await guest.agent.until_none_keeps_awake()

    first, second = [await guest.start("sleep 1000", keep_awake=True) for _ in range(2)]
    abandoned, wait = (asyncio.create_task(guest.agent.until_none_keeps_awake()) for _ in range(2))
    await guest.ask(calls.SignalCommand(first, 9))
    await guest.ask(calls.AttachCommand(first, follow=True))
    await guest.sh("true")
    assert not wait.done()
    abandoned.cancel()
    await guest.ask(calls.SignalCommand(second, 9))
    await wait
