import os

import pytest
from xla_kit import XY, brief, hlo

import spmdsim

GLOBAL = "channel_id=1, replica_groups=[2,4]<=[8], use_global_device_ids=true"
GATHER = f"  %g = f32[16,8] all-gather(%p), {GLOBAL}"


def read(*parts, **options):
    return spmdsim.observe(hlo(*parts, **options), mesh=XY).collectives


@pytest.mark.parametrize(
    ("spelling", "groups", "axes"),
    [
        ("{{0,4},{1,5}, {2, 6},{3,7}}", ((0, 4), (1, 5), (2, 6), (3, 7)), ("x",)),
        ("[4,2]<=[2,4]T(1,0)", ((0, 4), (1, 5), (2, 6), (3, 7)), ("x",)),
        ("mesh['a'=2,'b'=4] {'b'}", ((0, 1, 2, 3), (4, 5, 6, 7)), ("y",)),
        ("mesh['a'=2,'b'=4] {'b':(1)2}", ((0, 2), (1, 3), (4, 6), (5, 7)), ("y",)),
        ("mesh['a'=2,'b'=4] {'b','a'}", ((0, 4, 1, 5, 2, 6, 3, 7),), ("x", "y")),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'b'}", ((0, 4), (1, 5), (2, 6), (3, 7)), ("x",)),
        ("mesh['a'=2,'b'=4], device_ids=(7,6,5,4,3,2,1,0) {'b'}", ((7, 6, 5, 4), (3, 2, 1, 0)), ("y",)),
        ("{}", (tuple(range(8)),), ("x", "y")),
    ],
)
def test_spellings_of_groups(spelling, groups, axes):
    (c,) = read(f"  %r = f32[4,8] all-reduce(%p), channel_id=1, replica_groups={spelling}, use_global_device_ids=true")
    assert (c.groups, c.axes) == (groups, axes)


@pytest.mark.parametrize(
    ("attributes", "groups"),
    [
        ("all-reduce(%p), replica_groups={{0,1}}", ((0, 4), (1, 5), (2, 6), (3, 7))),
        ("all-reduce(%p), channel_id=1, replica_groups={{0},{1}}", ((0, 1, 2, 3), (4, 5, 6, 7))),
        ("all-to-all(%p), channel_id=1, replica_groups={{0,1},{2,3}}", ((0, 1), (2, 3), (4, 5), (6, 7))),
    ],
)
def test_ids_of_replicas_and_partitions_become_devices(attributes, groups):
    (c,) = read(f"  %r = f32[4,8] {attributes}", header="replica_count=2, num_partitions=4")
    assert c.groups == groups


def test_a_start_and_its_done_count_once():
    entry = f"""
      %a = (f32[4,8], f32[16,8]) all-gather-start(f32[4,8]{{1,0}} %p), {GLOBAL}
      %b = f32[16,8] all-gather-done((f32[4,8], f32[16,8]) %a)
      %c = (f32[4,8], s32[2]) all-reduce-start(%p, %q), {GLOBAL}
      %d = (f32[4,8], s32[2]) all-reduce-done(%c)
      %e = (f32[4,8], f32[4,8], u32[], u32[]) collective-permute-start(%p), source_target_pairs={{{{0,4}}}}
      %f = ((f32[4,8]), f32[1,8]) reduce-scatter-start(%p), {GLOBAL}
      %g = f32[1,8] reduce-scatter-done(%f), {GLOBAL}"""
    assert brief(read(entry)) == [
        ("all_gather", "float32", (16, 8), ("y",), 1),
        ("all_reduce", "float32", (4, 8), ("y",), 1),
        ("all_reduce", "int32", (2,), ("y",), 1),
        ("collective_permute", "float32", (4, 8), ("x",), 1),
        ("reduce_scatter", "float32", (1, 8), ("y",), 1),
    ]


def test_wrappers_count_once_for_each_call():
    entry = """
      %s = ((f32[4,8]), f32[16,8]) async-start(%p), calls=%outer
      %d = f32[16,8] async-done(%s), calls=%outer
      %c = f32[16,8] call(%p), to_apply=%inner"""
    before = f"%inner {{\n{GATHER}\n}}\n%outer {{\n  %f = f32[16,8] fusion(%p), kind=kCustom, calls=%inner\n}}"
    assert brief(read(entry, before)) == [("all_gather", "float32", (16, 8), ("y",), 1)] * 2


def test_the_pieces_of_an_all_to_all_are_one_array():
    pieces = ", ".join(["f8e4m3fn[1,8]{1,0}"] * 4)
    (c,) = read(f"  %a = ({pieces}) all-to-all(%p, %p, %p, %p), channel_id=1, replica_groups=[2,4]<=[8]")
    assert (c.dtype, c.shape, c.bytes) == ("float8_e4m3fn", (4, 1, 8), 24)


def test_tpu_layouts_and_fusions():
    def fusion(name, last):
        return f"%{name} (a: f32[4,8]) -> f32[16,8] {{\n{GATHER}\n  ROOT %z = f32[16,8] {last}\n}}\n"

    before = f"""%all-reduce-scatter.3 (a: bf16[4,8]) -> bf16[1,8] {{
      %r = bf16[4,8]{{1,0:T(8,128)(2,1)S(1)}} all-reduce(bf16[4,8]{{1,0:T(8,128)(2,1)}} %a), {GLOBAL}
      ROOT %s = bf16[1,8]{{1,0:T(2,128)(2,1)}} dynamic-slice(%r, %i, %j), dynamic_slice_sizes={{1,8}}
    }}
    {fusion("fused.1", 'custom-call(%g), custom_call_target="AsyncCollectiveStart"')}
    {fusion("async_collective_fusion.1", "negate(%g)")}
    {fusion("fused.2", 'custom-call(%g), custom_call_target="AsyncCollectiveDone"')}"""
    called = ["all-reduce-scatter.3", "fused.1", "async_collective_fusion.1", "fused.2"]
    entry = "\n".join(f"  %f{i} = f32[1] fusion(%p), kind=kCustom, calls=%{name}" for i, name in enumerate(called))
    assert brief(read(entry, before)) == [
        ("reduce_scatter", "bfloat16", (1, 8), ("y",), 1),
        ("all_gather", "float32", (16, 8), ("y",), 1),
    ]


def test_what_moves_nothing_between_devices_is_left_out():
    entry = f"""
      %a = f32[4,8] all-reduce(%p), channel_id=1, replica_groups=[8,1]<=[8], use_global_device_ids=true
      %b = f32[4,8] collective-permute(%p), channel_id=1, source_target_pairs={{{{0,0}},{{1,1}}}}
      %c = f32[0,8] all-gather(%p), {GLOBAL}
      %d = (f32[4,8], u32[], token[]) send(%p, %t), channel_id=3, is_host_transfer=true
      %e = f32[4,8] negate(%p), metadata={{op_name="f32[4] all-gather(x), replica_groups={{}}"}}"""
    seen = spmdsim.observe(hlo(entry))
    assert (list(seen.collectives), seen.caveats) == ([], [])


def test_a_send_between_devices_is_listed():
    pairs = 'frontend_attributes={_xla_send_recv_source_target_pairs="{{0,1},{1,2}}"}'
    (c,) = read(f"  %s = (f32[4,8], u32[], token[]) send(%p, %t), channel_id=3, {pairs}")
    assert (c.kind, c.shape, c.groups) == ("send", (4, 8), ((0, 1), (1, 2)))


def loop(start=0, step=1, test="compare(%i, %n), direction=LT", limit="constant(10)", config=""):
    before = f"""%body {{
      %c = (s32[], s32[]) parameter(0)
      %step = s32[] constant({step})
      %next = s32[] add(%c#0, %step)
    {GATHER}
      ROOT %t = (s32[], s32[]) tuple(%next, %c#1)
    }}
    %test {{
      %c = (s32[], s32[]) parameter(0)
      %i = s32[] get-tuple-element(%c), index=0
      %n = s32[] get-tuple-element(%c), index=1
      ROOT %go = pred[] {test}
    }}"""
    entry = f"""
      %first = s32[] constant({start})
      %limit = s32[] {limit}
      %carry = (s32[], s32[]) tuple(%first, %limit)
      %w = (s32[], s32[]) while(%carry), condition=%test, body=%body{config}"""
    return hlo(entry, before)


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 10),
        ({"start": 1, "step": 4}, 3),
        ({"start": 12}, 0),
        ({"test": "compare(%i, %n), direction=LE"}, 11),
        ({"test": "compare(%n, %i), direction=GT"}, 10),
        ({"start": 16, "step": -2, "test": "compare(%i, %n), direction=NE"}, 3),
        ({"step": -1}, None),
        ({"limit": "parameter(1)"}, None),
        ({"limit": "parameter(1)", "config": ', backend_config={"known_trip_count":{"n":"7"}}'}, 7),
    ],
)
def test_loop_counts(options, count):
    assert [c.count for c in spmdsim.observe(loop(**options)).collectives] == [count]


TABLES = """FileNames
1 "/lib/site-packages/flax/linen.py"
2 "/home/caf\\303\\251/model.py"
FunctionNames
1 "step"
FileLocations
1 {file_name_id=2 function_name_id=1 line=41 end_line=41}
2 {file_name_id=1 function_name_id=1 line=900 end_line=900}
StackFrames
1 {file_location_id=1 parent_frame_id=1}
2 {file_location_id=2 parent_frame_id=2}"""


def test_a_reshard_takes_the_users_own_line_from_the_op_it_is_for():
    user = '  %n = f32[16,8] negate(%g), metadata={op_name="jit(step)/mlp/neg" stack_frame_id=2}'
    (c,) = read(f"{GATHER}\n{user}", TABLES)
    assert (c.source.file, c.source.line, c.source.scope, len(c.source.stack)) == ("/home/café/model.py", 41, "mlp", 2)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"Step 1 = 3 s\nHere is my dump:\n```\n{text}```\nThanks".encode(),
        lambda text: repr(text).encode(),
        lambda text: "".join(f"\x1b[36m[rank{r}]:\x1b[0m {x}\n" for x in text.splitlines() for r in (0, 1)).encode(),
        lambda text: text.replace("%", "").replace(", replica_groups", ",\n      replica_groups").encode(),
    ],
)
def test_hlo_as_people_save_it(saved, tmp_path):
    (path := tmp_path / "dump.txt").write_bytes(saved(loop()))
    assert brief(spmdsim.observe(path, mesh="x=2, y=4").collectives) == [("all_gather", "float32", (16, 8), ("y",), 10)]


def test_an_excerpt_is_read_with_a_caveat():
    seen = spmdsim.observe(GATHER, mesh=XY)
    assert brief(seen.collectives) == [("all_gather", "float32", (16, 8), ("y",), 1)]
    assert "excerpt" in seen.caveats[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("HloModule m, entry_computation_layout={(f32[", "stops before its first"),
        (hlo(f"  %r = f32[4,8] collective-reduce(%p), {GLOBAL}"), "collective-reduce, which spmdsim does not know"),
        (hlo("  %r = f32[4,8] shuffle(%p), source_target_pairs={{0,1}}"), "shuffle, which"),
        (loop() + loop(), "second HloModule"),
        (hlo(GATHER.replace("[2,4]<=[8]", "[3,4]<=[8]")), "Line 7 .* do not add up"),
        (hlo(GATHER.replace("[2,4]<=[8]", "ring(8)")), "unknown way"),
        (hlo(GATHER.replace("[2,4]<=[8]", "[1,99999999999]<=[99999999999]")), "limit"),
        (hlo(GATHER.replace("f32[16", "q7[16")), "element type q7"),
        (hlo(GATHER, header="num_partitions=16"), "for 16 devices"),
        (hlo("  %c = f32[] call(%p), to_apply=%gone"), "%gone"),
        (hlo("  %c = f32[] call(%p), to_apply=%main_spmd"), "in a circle"),
    ],
)
def test_bad_hlo_gets_a_message(text, message):
    with pytest.raises(spmdsim.Error, match=message):
        spmdsim.observe(text, mesh=XY)


def test_a_dump_folder_gives_the_module_that_communicates(tmp_path):
    (tmp_path / "module_0001.jit_iota.sm_9.0_gpu_after_optimizations.txt").write_text(hlo(""))
    (tmp_path / "module_0002.jit_step.sm_9.0_gpu_after_optimizations.txt").write_text(hlo(GATHER))
    meshes = r'xla.sdy.meshes={mesh = #sdy.mesh<["data"=2, "model"=4]>}'
    (tmp_path / "module_0002.jit_step.before_optimizations.txt").write_text(meshes)
    seen = spmdsim.observe(tmp_path)
    assert (seen.stage, seen.collectives[0].axes) == ("final", ("model",))
    with pytest.raises(spmdsim.Error, match="xla_dump_hlo_pass_re"):
        spmdsim.observe(tmp_path, stage="partitioned")

    (tmp_path / "module_0003.jit_eval.sm_9.0_gpu_after_optimizations.txt").write_text(loop())
    with pytest.raises(spmdsim.Error, match=r"module_0002\.jit_step, module_0003\.jit_eval"):
        spmdsim.observe(tmp_path)
    assert spmdsim.observe(tmp_path, module="eval").collectives[0].count == 10


def test_an_excerpt_names_a_fused_collective_whose_body_is_missing():
    line = "%fusion.7 = bf16[8,64]{1,0:T(8,128)(2,1)} fusion(%fusion.6), kind=kCustom, calls=%all-reduce-scatter.2"
    assert "%fusion.7 is a collective" in str(spmdsim.observe(line))
    assert "is a collective" not in str(spmdsim.observe(line.replace("all-reduce-scatter", "fused_computation")))


def test_an_excerpt_in_a_log_is_read():
    assert len(spmdsim.observe(f"I0101 10:00:01 dump.cc:7] {GATHER}", mesh=XY).collectives) == 1


def test_a_dump_cut_anywhere_says_so_and_is_no_stage():
    whole = loop().replace("num_partitions=8", "num_partitions=8, entry_computation_layout={()->()}")
    for end in range(whole.index("%step") + 1, len(whole) - 2, 3):
        seen = spmdsim.observe(whole[:end])
        assert "cut short" in seen.caveats[0]
        assert len(seen.collectives) == (GATHER + "\n" in whole[:end])
    with pytest.raises(spmdsim.InputError, match="cut short, so it is not XLA's partitioned"):
        spmdsim.observe(whole[:end], stage="partitioned")


def test_an_old_dump_has_its_devices_in_its_shardings():
    entry = """
      %q = f32[4,8] parameter(1), sharding={devices=[2,1,3]0,1,2,3,4,5 last_tile_dim_replicate}
      %r = f32[4,8] all-reduce(%q), channel_id=1, replica_groups={{0}}"""
    assert spmdsim.observe(hlo(entry, header="")).collectives[0].groups == ((0, 1, 2, 3, 4, 5),)


def test_a_kernel_that_communicates_is_a_caveat():
    kernel = '  %k = f32[4,8] custom-call(%p), custom_call_target="tpu_custom_call", backend_config='
    assert "may be missing" in spmdsim.observe(hlo(kernel + '{"has_communication":true}')).caveats[0]
    assert not spmdsim.observe(hlo(kernel + '{"has_communication":false}')).caveats


BEFORE, FINAL = "before_optimizations.txt", "cpu_after_optimizations.txt"
PARTITIONED = "0004.spmd-partitioning.after_spmd-partitioning.before_cleanup.txt"


def dump(folder, second, module, text, *stages):
    for stage in (BEFORE, *stages):
        (path := folder / f"{module}.{stage}").write_text(text)
        os.utime(path, (second, second))


def test_a_stage_that_an_earlier_run_left_is_not_read(tmp_path):
    dump(tmp_path, 10, "module_0001.jit_step", hlo(""), PARTITIONED, FINAL)
    dump(tmp_path, 20, "module_0001.jit_step", hlo(GATHER), FINAL)
    seen = spmdsim.observe(tmp_path)
    assert (seen.stage, len(seen.collectives), seen.module) == ("final", 1, "module_0001.jit_step")
    assert str(seen).startswith("XLA's final program module_0001.jit_step")
    with pytest.raises(spmdsim.InputError, match="an earlier run left"):
        spmdsim.observe(tmp_path, stage="partitioned")
    dump(tmp_path, 30, "module_0001.jit_step", hlo(GATHER))
    with pytest.raises(spmdsim.InputError, match="cut short"):
        spmdsim.observe(tmp_path)


def test_a_module_that_an_earlier_run_left_is_read_only_by_its_whole_name(tmp_path):
    dump(tmp_path, 10, "module_0005.jit_train", hlo(GATHER), FINAL)
    dump(tmp_path, 20, "module_0002.jit_step", hlo(""), FINAL)
    assert spmdsim.observe(tmp_path).module == "module_0002.jit_step"
    with pytest.raises(spmdsim.InputError, match=r"an earlier run left module_0005\.jit_train"):
        spmdsim.observe(tmp_path, module="train")
    assert spmdsim.observe(tmp_path, module="module_0005.jit_train").collectives


@pytest.mark.parametrize(("name", "stages"), [("jit_step", [FINAL]), ("jit_unfinished", [])])
def test_a_module_that_communicates_does_not_hide_a_later_one(tmp_path, name, stages):
    dump(tmp_path, 10, "module_0001.jit_step", hlo(GATHER), FINAL)
    dump(tmp_path, 20, f"module_0002.{name}", hlo(""), *stages)
    with pytest.raises(spmdsim.InputError, match="several programs"):
        spmdsim.observe(tmp_path)
