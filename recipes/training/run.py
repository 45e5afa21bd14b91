"""The life of a run: claim a folder, start or resume, write the model, publish it."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from accelerate.utils.memory import should_reduce_batch_size
from filelock import FileLock, Timeout

from inkgpt.recipes.data import Splits
from inkgpt.recipes.publishing import check_push, push_folder
from inkgpt.recipes.training import checkpoint
from inkgpt.recipes.training.arguments import RunConfig
from inkgpt.recipes.training.base_model import BaseModel
from inkgpt.recipes.training.dry_run import preview
from inkgpt.recipes.training.final_model import holds_model, name_adapter_base, write_final_model
from inkgpt.recipes.training.process import prepare_process
from inkgpt.recipes.training.run_record import RunRecord
from inkgpt.recipes.training.trainer import FastTrainer
from inkgpt.recipes.training.trainer_internals import load_models_whole

logger = logging.getLogger(__name__)

ADVICE = (
    "Read progress.html there, then try a lower --learning_rate or --target_kl in another --output_dir; "
    "--stop_on_collapse false goes on regardless."
)


@contextmanager
def open_run(args: RunConfig) -> Iterator["Run"]:
    """Check all that can be checked before the data and the model are loaded, and hold the output folder."""
    prepare_process(args)
    load_models_whole()
    with ExitStack() as stack:
        if args.dry_run:
            args.output_dir = stack.enter_context(tempfile.TemporaryDirectory())
            args.report_to, args.push_to_hub = [], False
        run = Run(args, Path(str(args.output_dir)))
        RunRecord.read(run.folder)  # refuses a folder that holds anything else
        if run.writes and args.push_to_hub:
            name = args.hub_model_id or run.folder.resolve().name
            args.hub_model_id = check_push(name, token=args.hub_token, private=args.hub_private_repo)
        if run.writes:
            run.folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(run.folder / ".lock", timeout=0))
            except Timeout:
                raise ValueError(f"another run is writing to {run.folder} right now") from None
            for leftover in (checkpoint.UNFINISHED, checkpoint.DISCARDED):  # of a run that was killed
                shutil.rmtree(run.folder / leftover, ignore_errors=True)
        try:
            yield run
        except KeyboardInterrupt:
            logger.warning("Interrupted. %s", checkpoint.describe_latest(run.folder))
            raise SystemExit(130) from None
        except (RuntimeError, MemoryError) as error:
            if not (isinstance(error, MemoryError) or should_reduce_batch_size(error)):
                raise
            raise ValueError(
                "out of memory. Lower --max_tokens_per_micro_batch or add --activation_checkpointing, and the run "
                "continues; or start a new one with --use_peft or a smaller --max_length. "
                + checkpoint.describe_latest(run.folder)
            ) from error


@dataclass
class Run:
    args: RunConfig
    folder: Path

    @property
    def writes(self) -> bool:
        return self.args.process_index == 0

    def train(self, trainer: FastTrainer, base: BaseModel, splits: Splits, **also_known_by: str) -> None:
        """Bring the folder to a finished model, from wherever the run has got to."""
        args = self.args
        if args.dry_run:
            preview(trainer, splits)
            return
        settings = args.learning_settings() | base.settings()
        contents = {"model": base.fingerprint, "data": splits.fingerprint}
        contents |= {name.replace("_", " "): value for name, value in also_known_by.items()}
        record = self.claim({"recipe": args.recipe} | contents | settings)

        if record.finished_steps == trainer.total_steps and holds_model(self.folder, record.finished_steps):
            logger.info("This run is finished: its model is in %s.", self.folder)
        else:
            self.reach_last_step(trainer, base, record)
            if base.arguments.quantization_bits:
                trainer.release_weights()  # memory is short, and the merge reads the checkpoint's own
            if self.writes:
                self.finish(base, splits, record, settings | {"steps": trainer.total_steps})
        if self.writes and args.push_to_hub:
            access = {"token": args.hub_token, "private": args.hub_private_repo, "revision": args.hub_revision}
            logger.info("Pushed to %s", push_folder(self.folder, args.hub_model_id, **access))

    def claim(self, identity: dict[str, Any]) -> RunRecord:
        record = RunRecord.read(self.folder)
        if record and not (record.finished_steps or checkpoint.latest(self.folder)):
            record = None  # that run left nothing to lose
        if record and (differences := record.differences(identity)):
            raise ValueError(
                f"{self.folder} belongs to another run: {'; '.join(differences)}. Nothing was changed. "
                "Choose another --output_dir, or restore the settings to continue that run."
            )
        progress = (checkpoint.step_of(checkpoint.latest(self.folder)), record.finished_steps if record else 0)
        views = gather_object([(identity, progress)])
        if differences := [text for theirs, _ in views for text in RunRecord(views[0][0]).differences(theirs)]:
            raise ValueError(f"the machines were given different runs: {'; '.join(dict.fromkeys(differences))}")
        if any(theirs != progress for _, theirs in views):
            raise ValueError(f"the machines see different contents in {self.folder}; copy machine 0's to the others")
        if record is None:
            record = RunRecord(identity)
            if self.writes:
                record.write(self.folder)
                checkpoint.discard(self.folder / "base")
        return record

    def reach_last_step(self, trainer: FastTrainer, base: BaseModel, record: RunRecord) -> None:
        last, total = checkpoint.latest(self.folder), trainer.total_steps
        done = checkpoint.step_of(last)
        if (reached := max(done, record.finished_steps)) > total:
            raise ValueError(f"{self.folder} is at step {reached}, past this budget of {total}; a budget can only grow")
        if reached and not last:
            raise ValueError(f"{self.folder} has no checkpoint to go on from; train from it into another --output_dir")
        if last:
            checkpoint.require_whole(last)
            if done == total:
                # Only a run's last step evaluates the model and finishes it off.
                if checkpoint.read_json(last / checkpoint.STATE)["max_steps"] != total:
                    raise ValueError(f"{self.folder} is already at step {done} of a longer run; give a larger budget")
                return
            checkpoint.require_resumable(trainer, last)
        if base.arguments.use_peft:
            name_adapter_base(base, trainer.saved_parts()[""][1], self.folder, write=self.writes)

        logger.info(
            "%s %d steps of %d examples, in micro-batches of up to %d tokens%s%s.",
            f"Resuming from step {done} of" if done else "Training for",
            *(total, self.args.batch_size, trainer.plan.max_tokens),
            ", with activation checkpointing" * trainer.plan.recompute_activations,
            ", with compiled code" * trainer.compiles,
        )
        trainer.train(last)
        total = trainer.total_steps  # a budget in minutes moves the last step
        if trainer.state.global_step < total and not trainer.carried.get("stopped"):
            logger.warning("Stopped at step %d of %d. The same command continues.", trainer.state.global_step, total)
            raise SystemExit(128 + trainer.interruptions.signal)

    def finish(self, base: BaseModel, splits: Splits, record: RunRecord, settings: dict[str, Any]) -> None:
        last = checkpoint.all_checkpoints(self.folder)[-1]
        carried = checkpoint.carried_by(last)
        stopped, best = carried.get("stopped"), carried.get("best")
        if stopped and not best:
            raise ValueError(f"{stopped}. No policy had done well on held-out prompts, so none was kept. {ADVICE}")
        card = {"recipe": self.args.recipe, "data": splits.description, "dataset_ids": splits.hub_ids}
        results = write_final_model(last, base, card | {"settings": settings})
        record.finished_steps = checkpoint.step_of(last)
        record.write(self.folder)
        checkpoint.keep_newest(self.folder, 0 if self.args.save_strategy == "no" else self.args.save_total_limit)
        for name, value in results.items():
            if name.startswith("eval_") and name != "eval_examples":
                before = f"{results[f'start_{name}']:.3f} → " if f"start_{name}" in results else ""
                logger.info("Held-out %s: %s%.3f", name.removeprefix("eval_").replace("_", " "), before, value)
        if best and best.get("is_no_gain"):
            logger.warning("No round scored above the starting model on held-out prompts, so keep using that one.")
        kept = f"best policy, that of round {best['step']}," if best else "model"
        if stopped:
            raise ValueError(f"{stopped}. The {kept} is in {self.folder}. {ADVICE}")
        logger.info("The %s is in %s.", kept, self.folder)
