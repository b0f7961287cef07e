import pytest

from airflow_provider.job.errors import GpuJobsError, InvalidJob


def test_a_mounted_volume_needs_no_workload(site_with, tree, tmp_path):
    site = site_with(mounted_at=str(tmp_path / "seen"))
    site.root.mkdir()
    (tmp_path / "seen").symlink_to(site.root)

    assert site.ship(tree) is None

    assert not site.requests and site.mover.has(site.digest)
    assert (site.root / "store/incoming").stat().st_mode & 0o777 == 0o777
    site.assert_holds(tree)
    next((site.root / "store/objects").iterdir()).unlink()
    assert not site.mover.has(site.digest)


def test_a_worker_without_the_mount_says_so(site_with, tree, tmp_path):
    with pytest.raises(GpuJobsError, match="Mount the volume there, or remove mounted_at"):
        site_with(mounted_at=str(tmp_path / "absent/jobs")).ship(tree)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mounted_at", "relative/path"),
        ("staging_url", "bucket/prefix"),
        ("staging_url", "s3://key:hunter2@bucket/prefix"),
        ("mover_timeout", "soon"),
    ],
)
def test_a_bad_extra_is_named(site_with, name, value):
    with pytest.raises(InvalidJob, match=name) as raised:
        site_with(**{name: value})
    assert "hunter2" not in str(raised.value)
