from ds_gradfix.patches import PATCH_NAMES, WITH_PAGES
from ds_gradfix.plan import PatchState, plan
from ds_gradfix.run_info import Family, Run
from ds_gradfix.settings import Settings


def states(release, settings=None, **facts):
    run = Run(release, **{"family": Family.FUSED, "precision": "fp16", **facts})
    return {decision.patch.name: decision.state for decision in plan(release, run, settings or Settings())}


def test_each_module_declares_the_patch_of_its_name():
    assert PATCH_NAMES[: len(WITH_PAGES)] == WITH_PAGES and len(set(PATCH_NAMES)) == len(PATCH_NAMES)


def test_release_config_and_settings_each_decide():
    assert states("0.20.3")["fp16-loss-scale"] is PatchState.ACTIVE
    assert states("0.18.2")["fp16-loss-scale"] is PatchState.NOT_ON_RELEASE
    assert states("0.20.3", family=Family.ZERO3)["fp16-loss-scale"] is PatchState.NOT_FOR_CONFIG
    assert states("0.20.3", Settings(disable=("fp16-loss-scale",)))["fp16-loss-scale"] is PatchState.DISABLED
    assert states("0.18.2", Settings(enable=("fp16-loss-scale",)))["fp16-loss-scale"] is PatchState.ACTIVE


def test_a_patch_is_disabled_with_the_one_that_it_requires():
    settings = Settings(disable=("nonfinite-skip",))
    assert states("0.20.3", settings, family=Family.ZERO3, autocast="fp16")["autocast-clip"] is PatchState.DISABLED


def test_an_untested_build_gets_the_patches_of_its_neighbours():
    assert states("0.18.3+abc123")["fp16-loss-scale"] is PatchState.ACTIVE
    assert states("0.18.2+abc123")["fp16-early-return"] is PatchState.ACTIVE
    assert states("0.21.0")["fp16-loss-scale"] is PatchState.ACTIVE
    assert states("0.21.0")["fp16-early-return"] is PatchState.NOT_ON_RELEASE
    assert states("not a version")["fp16-loss-scale"] is PatchState.ACTIVE
    assert states("0.18.2+unknown")["fp16-loss-scale"] is PatchState.NOT_ON_RELEASE


def test_a_patch_that_could_harm_stays_off_on_an_untested_build():
    facts = {"family": Family.ZERO12, "moe": True}
    assert states("0.13.5", **facts)["moe-scale"] is PatchState.ACTIVE
    assert states("0.13.5+fork", **facts)["moe-scale"] is PatchState.UNSUPPORTED
    assert states("0.13.5+fork", Settings(enable=("moe-scale",)), **facts)["moe-scale"] is PatchState.ACTIVE
    assert states("0.21.0", **facts)["moe-scale"] is PatchState.NOT_ON_RELEASE


def test_a_repair_that_a_fix_could_double_waits_for_a_newer_release_to_be_tested():
    facts = {"family": Family.ZERO12, "stage": 2, "optimizer": "muon", "clipping": True}
    facts |= {"config": {"tensor_parallel": {"autotp_size": 2}}, "features": None}
    for name in ("muon-clipping", "head-norms"):
        assert states("0.20.4", **facts)[name] is PatchState.ACTIVE
        assert states("0.99.0", **facts)[name] is PatchState.UNSUPPORTED
        assert states("0.99.0", Settings(enable=(name,)), **facts)[name] is PatchState.ACTIVE
