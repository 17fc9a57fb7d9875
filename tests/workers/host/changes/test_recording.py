"""What counts as an item's own change, and what is left out and said."""

import asyncio
import io
import os
import tarfile
import time

import pytest

from holon.domain.records import HolonError
from holon.protocol.changes import StopRecording, Undo
from holon.protocol.jobs import RunCommand, SendInput, StopCommand
from holon_bus.local.config_files import set_profile
from holon_bus.local.home import Home
from holon_workers.host.backup import TarStream
from holon_workers.host.changes import comparison, snapshots
from holon_workers.host.changes.line_merge import merge_lines
from holon_workers.host.commands.spool import Spool
from support.change_sets import GIT, Item, files_of, sh
from support.dying_host import kill_during
from support.host import Host, until


async def notes(item):
    return " ".join((await item.changes()).notes)


async def test_names_modes_and_large_texts_are_reported_as_they_are(host, item):
    sh(host.root, "mkdir src; seq 50 >src/OldName.py; echo true >run")
    await item.run("mv src/OldName.py 'src/new name.py'; chmod +x run; seq 50000 >big.csv")
    await item.run("mkdir many; for n in $(seq 250); do echo x$n >many/$n; done")
    files = {file.path: file for file in (await item.changes()).files}
    assert len(files) == 253 and files["src/new name.py"].old_path == "src/OldName.py"
    assert (files["run"].status, files["run"].new_mode) == ("modified", "100755")
    assert (files["big.csv"].binary, files["big.csv"].added, files["big.csv"].cut) == (
        False,
        50000,
        True,
    )


async def test_a_file_whose_lines_were_cut_can_be_read_by_itself(item):
    await item.run("seq 5000 | tee a >b")
    assert [file.cut for file in (await item.changes()).files] == [True, True]
    [file] = (await item.changes("b")).files
    assert (file.path, file.cut, len(file.hunks[0].lines)) == ("b", False, 5000)


@pytest.mark.parametrize("how", ["pull --rebase", "pull --no-rebase --no-edit"])
async def test_a_colleagues_commits_are_not_the_items(host, item, repository, how):
    sh(repository, "git clone -q . ../origin; git remote add origin ../origin")
    await item.run(f"sed -i.bak s/^2$/mine/ a; rm a.bak; {GIT} commit -qam Mine")
    sh(
        repository.parent / "origin",
        "echo theirs | tee -a a b >c; git add .; git commit -qm Theirs",
    )
    await item.run(f"{GIT} {how} -q origin main; echo after >>b")
    assert await item.lines() == {"a": ["-2", "+mine"], "b": ["+after"]}
    [commit] = (await item.changes()).commits
    assert sh(repository, "git log --format='%H %s' --grep Mine") == f"{commit.sha} Mine\n"
    assert "a, b, c" in await notes(item)


async def test_dropping_a_commit_is_a_change(item, repository):
    await item.run(f"echo more >>a; {GIT} commit -qam More")
    await item.run("git reset -q --hard HEAD~")
    assert await item.lines() == {}


async def test_the_diff_needs_nothing_of_the_repository(host, item, repository):
    await item.run("echo more >>a")
    sh(repository, "rm -rf .git a")
    sh(host.home.path, "rm -rf cache")
    assert await item.lines() == {"a": ["+more"]}


async def test_nothing_that_the_repository_names_runs_or_converts(item, repository):
    trap = repository.parent / "trap"
    sh(repository, f"printf '#!/bin/sh\\ntouch {trap}.ran\\n' >{trap}; chmod +x {trap}")
    sh(repository, "git init -q inner; cd inner; echo x >x; git add .; git commit -qm x")
    keys = "filter.x.clean filter.x.process diff.x.textconv diff.external core.fsmonitor"
    for folder in (repository, repository / "inner"):
        sh(
            folder,
            "echo '* filter=x diff=x text ident working-tree-encoding=UTF-16' >.gitattributes",
        )
        sh(folder, f"for key in {keys}; do git config $key {trap}; done")
    sh(repository, r"printf '$Id: 1 $\r\n' | tee a >inner/x")
    before = files_of(repository)
    await item.run(r"printf 'two\r\n' | tee -a a >>inner/x")
    assert await item.lines() == {"a": ["+two"], "inner/x": ["+two"]}
    await item.undo()
    assert files_of(repository) == before and not trap.with_suffix(".ran").exists()


async def test_ignored_files_count_once_a_tool_writes_them_and_are_named_otherwise(
    item, repository
):
    sh(repository, "printf '.env\\n*.log\\nbuild/\\n' >.gitignore; echo A=1 >.env; chmod 600 .env")
    sh(repository, "echo old >kept.log; git add -f kept.log; git commit -qm Log")
    await item.write(".env", "A=2\n")
    await item.run("rm .env; echo new >>kept.log; mkdir build; echo x | tee build/x >run.log")
    assert await item.lines() == {".env": ["-A=1"], "kept.log": ["+new"]}
    assert "build, run.log" in await notes(item)
    await item.undo()
    assert (repository / ".env").read_text() == "A=1\n"
    assert (repository / ".env").stat().st_mode & 0o777 == 0o600


async def test_a_file_that_stops_or_starts_being_ignored_is_not_added_or_deleted(item, repository):
    sh(repository, "echo .env >.gitignore; echo mine | tee .env >notes")
    await item.run("echo notes >.gitignore")
    assert list(await item.lines()) == [".gitignore"]
    await item.undo()
    assert (repository / ".env").exists()


async def test_a_subfolder_obeys_its_repositorys_rules_and_its_patch_applies(
    host, item, repository
):
    sh(repository, "mkdir api; printf '/api/out\\n*.o\\n' >.gitignore")
    host.root = repository / "api"
    await item.run("echo x | tee out main.o >main.c")
    found = await item.changes()
    assert (found.directory, [file.path for file in found.files]) == (
        str(repository),
        ["api/main.c"],
    )


async def test_huge_files_and_directories_are_left_out_and_said(host, item, monkeypatch):
    sh(host.root, "echo small >grows")
    await item.run("truncate -s 40M grows huge; echo x >small")
    assert list(await item.lines()) == ["small"] and "grows, huge" in await notes(item)
    monkeypatch.setattr(snapshots, "MAX_FILES", 5)
    await item.run("touch 1 2 3 4 5 6")
    await item.write("tool", "x")
    assert list(await item.lines()) == ["small", "tool"]
    assert f"{host.root} is not recorded" in await notes(item)


async def test_a_snapshot_holds_nothing_that_the_sandbox_hides(host, item, tmp_path):
    host.policy, host.root = {"sandbox": "workspace"}, tmp_path.resolve() / "user"
    sh(tmp_path, "mkdir -p user/.ssh user/code outside; echo hidden | tee user/.ssh/id >outside/f")
    sh(host.root, "echo x >code/f")
    await item.run("mv code/f code/g; ln -s ../../outside code/f")
    assert set(await item.lines()) == {"code/f", "code/g"}
    [store] = host.home.path.glob("cache/snapshots/*/")
    assert "hidden" not in sh(store, "git --git-dir=. cat-file --batch-all-objects --batch")


async def test_an_undo_follows_no_symlink(host, item):
    sh(host.root, "mkdir d ../outside; echo x | tee d/f >d/g")
    await item.run("rm d/f; echo new >new")
    sh(host.root, "rm -r d; ln -s ../outside d")
    before = files_of(host.root)
    with pytest.raises(HolonError):
        await item.undo()
    assert files_of(host.root) == before and not os.listdir(host.root.parent / "outside")
    assert len((await item.changes()).steps) == 1


async def test_secrets_are_masked_in_texts_and_withheld_in_binary_files(host, item):
    set_profile(host.home, "some", key := "key-0123456789abcdef")
    await item.run(rf"echo {key} >text; printf '\0{key}' >blob; printf '\351{key}' >latin")
    found = await item.changes()
    assert key not in found.model_dump_json() and "GIT binary patch" not in found.patch
    assert [file.path for file in found.files] == ["blob", "latin", "text"]
    assert "masked in text" in await notes(item) and "lacks blob, latin" in await notes(item)


@pytest.mark.parametrize("keys", [False, True])
async def test_a_change_set_that_holds_a_secret_is_backed_up_only_with_keys(host, item, keys):
    await item.run(f"echo {(key := 'key-0123456789abcdef')[:5]}''{key[5:]} >env")
    await Item(host, "work_2").write("env2", key)
    await Item(host, "work_3").write("plain", "x")
    set_profile(host.home, "some", key)
    stream = TarStream(host.home, keys=keys)
    with tarfile.open(fileobj=io.BytesIO(b"".join(iter(stream.read, b"")))) as tar:
        logs = {name.split("/")[2] for name in tar.getnames() if name.startswith("changes/main/")}
    assert logs == ({"work_1", "work_2", "work_3"} if keys else {"work_3"})
    assert len(stream.notes) == 3 - len(logs)


async def test_a_server_does_not_claim_others_edits(host, item):
    outcomes = await item.start("read")
    sh(host.root, "echo x >operators")
    await item.write("own", "x")
    await host.do(StopCommand(task_id="task_1"))
    await anext(outcomes)
    assert list(await item.lines()) == ["own"] and "operators" in await notes(item)


@pytest.mark.parametrize("released", [False, True])
async def test_a_background_command_counts_while_its_item_holds_the_directory(host, item, released):
    sh(host.root, "seq 3 >shared")
    outcomes = await item.start("read; echo built | tee -a shared >built")
    await Item(host, "work_2").write("shared", "other\n1\n2\n3\n")
    with pytest.raises(HolonError) as refused:
        await Item(host, "work_2").undo()
    assert refused.value.code == "busy"
    if released:
        await host.do(StopRecording(task_ids=("task_1",)))
    await host.do(SendInput(task_id="task_1", text="\n"))
    await anext(outcomes)
    assert await item.lines() == ({} if released else {"built": ["+built"], "shared": ["+built"]})


async def test_a_command_that_outlives_its_host_is_recorded_once(host, item, monkeypatch):
    monkeypatch.setattr(comparison, "LATE_SECONDS", 0)
    cmd = "echo 1 >early; until [ -e ../go ]; do sleep 0.02; done; echo 2 >late"
    job = item.job(RunCommand(cmd=cmd, yield_time_ms=60_000), "task_1")
    first = asyncio.create_task(host.outcomes(job))
    await until((host.root / "early").exists)
    first.cancel()
    await asyncio.wait([first])
    (host.root.parent / "go").touch()
    end = await Spool.of(host.context(), "task_1").wait()
    await until(lambda: time.time() > end.at + 0.05)
    sh(host.root, "echo 3 >operators")
    host.restart()
    for _ in range(2):
        [outcome] = await host.outcomes(job)
        assert outcome.changed == (str(host.root / "early"), str(host.root / "late"))
    assert len((await item.changes()).steps) == 1 and "operators" in await notes(item)


async def test_undo_goes_back_to_a_step_and_lists_what_stays(item, repository):
    await item.write("one", "1")
    after_one = files_of(repository)
    await item.run(
        f"mkdir -p d/e; echo 2 >d/e/two; git add .; {GIT} commit -qm Two; git push || true"
    )
    with pytest.raises(HolonError) as refused:
        await item.undo(to=3)
    assert refused.value.code == "invalid"
    with pytest.raises(HolonError) as refused:
        await item.undo(writers={str(repository): "work_2"})
    assert refused.value.code == "busy"
    done = await item.undo(to=1)
    assert files_of(repository) == after_one and not (repository / "d").exists()
    assert (done.files, len(done.irreversible)) == (("d/e/two",), 2)
    await item.undo(to=done.redo_to)
    assert (repository / "d/e/two").exists()


async def test_undo_refuses_if_someone_changed_the_items_own_lines_between_its_steps(host, item):
    sh(host.root, "seq 3 >f")
    await item.write("f", "1\nitem\n3\n")
    sh(host.root, r"printf '1\noperator\n3\n' >f")
    await item.run("echo 4 >>f")
    assert not any("operator" in line for line in (await item.lines())["f"])
    with pytest.raises(HolonError, match="lines of f"):
        await item.undo()
    await item.undo(to=1)
    assert (host.root / "f").read_text() == "1\noperator\n3\n"


def test_a_last_line_without_a_newline_does_not_swallow_the_next():
    merged = merge_lines([b"x"], [b"x\n", b"y\n"], [b"x\n", b"y\n", b"z\n"])
    assert merged == (b"x\nz\n", False)


async def test_a_command_that_names_another_workspace_claims_only_its_own_changes_there(host, item):
    sh(host.root, "mkdir ../other")
    mine, other = host.root, host.root.with_name("other")
    host.policy |= {"roots": (str(mine), str(other))}
    await item.run("echo 1 | tee a b >../other/named")
    host.root = other
    rival = Item(host, "work_2")
    outcomes = await rival.start("read; echo 2 >rivals; read")
    host.root = mine
    reading = asyncio.create_task(
        item.run("touch ../up; until [ -e ../other/rivals ]; do sleep 0.02; done")
    )
    await until(mine.with_name("up").exists)
    await host.do(SendInput(task_id="task_1", text="\n"))
    await reading
    await host.do(SendInput(task_id="task_1", text="\n"))
    await anext(outcomes)
    assert list(await rival.lines()) == ["rivals"]
    found = await item.changes()
    assert [file.path for file in found.files] == ["a", "b", "named"]
    assert (found.directory, list(found.other_patches)) == (str(mine), [str(other)])


async def test_a_restored_home_undoes_its_own_files_and_not_the_originals(host, item):
    host.root = original = host.home.agent_home("main")
    await item.write("note", "x")
    restored = Home(host.home.path.with_name("restored"))
    backup = io.BytesIO(b"".join(iter(TarStream(host.home).read, b"")))
    with tarfile.open(fileobj=backup) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
        tar.extractall(restored.path)
    await Item(Host(restored, restored.agent_home("main"))).undo()
    assert (original / "note").exists() and not (restored.agent_home("main") / "note").exists()


async def test_an_undo_that_was_killed_is_taken_back_if_a_file_is_edited_meanwhile(host, item):
    sh(host.root, "echo old | tee a b c >d")
    await item.run("echo new | tee a b c >d")
    sh(host.root, "echo old >d")
    kill_during(host, item.review_job(Undo(), "job_undo"), 2)
    assert sh(host.root, "cat a b; echo mine >c") == "old\nnew\n"
    with pytest.raises(HolonError, match="since: c"):
        await item.undo(id="job_undo")
    assert sh(host.root, "ls -A; cat *").split() == [*"abcd", "new", "new", "mine", "old"]


async def test_changes_deep_in_an_ignored_folder_are_said_to_be_left_out(host, item):
    sh(host.root, "mkdir -p node_modules/deep; echo 1 >node_modules/deep/f")
    await item.run("echo 2 >node_modules/deep/f")
    assert await item.lines() == {} and "ignores" in await notes(item)
