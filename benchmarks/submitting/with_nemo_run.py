"""Submit with NeMo Run, less the status call and the farewell that it would add by default."""

import secrets

import nemo_run as run

from submitting.forking import PARTITION, serve


def submit(order):
    executor = run.SlurmExecutor(
        account="research",
        partition=PARTITION,
        tunnel=run.SSHTunnel(
            host=order.host, port=order.port, user=order.user, identity=order.key_file, job_dir=order.root
        ),
        packager=run.GitArchivePackager(),
        poll_estimated_start_time=False,
    )
    title = f"bench{secrets.token_hex(4)}"
    with run.Experiment(title, skip_status_at_exit=True, enable_goodbye_message=False) as experiment:
        experiment.add(run.Script(inline="true"), executor=executor)
        experiment.run(detach=True)


if __name__ == "__main__":
    serve(submit)
