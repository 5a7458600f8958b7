"""Follows a job in both clients, while `tests/tests/sdks.rs` kills the leader. Arguments: its address, and the job."""

import asyncio
import sys

import leasehand

leader, job = sys.argv[1:]


def show(output):
    print(output.text, end="", flush=True)


async def main():
    with leasehand.Client(controllers=[leader]) as blocking:
        async with leasehand.AsyncClient(controllers=[leader]) as client:
            run, pieces, begun = blocking.run("h1", shell=job, detach=True), [], asyncio.Event()

            def take(output):
                pieces.append(output.text)
                begun.set()

            following = asyncio.create_task(client.wait(run, on_output=take))
            await begun.wait()
            ended = await asyncio.to_thread(blocking.follow, run, on_output=show)
            assert await following == ended.check()
            assert "".join(pieces) == ended.jobs[0].stdout and ended.jobs[0].attempts == 1
            blocking.run("h1", ["true"], wait_online="1m").check()


asyncio.run(main())
