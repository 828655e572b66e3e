"""Makes the asyncio classes look blocking, so that one suite tests both."""

import inspect
from functools import partial


class Awaited:
    def __init__(self, loop, target):
        self._loop = loop
        self._target = target

    def __getattr__(self, name):
        value = getattr(self._target, name)
        return partial(self._call, value) if inspect.isroutine(value) else self._wrap(value)

    def __call__(self, *args, **kwargs):
        return self._call(self._target, *args, **kwargs)

    def __enter__(self):
        return self.__aenter__()

    def __exit__(self, *error):
        return self.__aexit__(*error)

    def __iter__(self):
        return self.__aiter__()

    def __next__(self):
        try:
            return self.__anext__()
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self):
        return self.aclose() if inspect.isasyncgen(self._target) else self._call(self._target.close)

    def _call(self, function, *args, **kwargs):
        kwargs = {k: v._target if isinstance(v, Awaited) else v for k, v in kwargs.items()}

        async def call():
            result = function(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        return self._wrap(self._loop.run_until_complete(call()))

    def _wrap(self, value):
        if isinstance(value, list):
            return [self._wrap(each) for each in value]
        ours = type(value).__name__.startswith("Async") or inspect.isasyncgen(value)
        return Awaited(self._loop, value) if ours else value
