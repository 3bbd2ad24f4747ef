"""One small training run under each framework. Each logs its steps, and can die and resume."""

import json
import logging
import os
import warnings
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as distributed
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments

import featstore
import featstore.torch

EPOCHS = 3


@dataclass
class Run:
    framework: str
    store: Path
    folder: Path  # for the checkpoint
    log: Path
    ranks: int = 2
    workers: int = 0
    save_at: int | None = None  # It saves after so many steps, and is killed in the next.
    resumes: bool = False
    own_loader: bool = False  # a DataLoader of the user's, with our Dataset and sampler
    has_ranks: bool = False  # The sampler is given rank= and world_size=.
    moves: bool = True
    limits: dict | None = None
    is_stateful: bool = False  # Accelerate's use_stateful_dataloader, with a registered loader
    peeks: bool = False  # It looks at a batch before the framework takes the loader.
    rank: int = 0
    steps: int = 0

    def loader(self, kind=torch.utils.data.DataLoader):
        store = featstore.open(self.store)
        ranks = {"rank": self.rank, "world_size": self.ranks} if self.has_ranks else {}
        limits = self.limits or {"max_frames": 150, "bucketing": False}
        self.sampler = featstore.BatchSampler(store.lengths, **limits, **ranks)
        if self.own_loader:
            dataset = featstore.torch.Dataset(store)
            loader = kind(
                dataset, batch_sampler=self.sampler, collate_fn=collate, num_workers=self.workers
            )
        else:
            loader = featstore.torch.loader(store, self.sampler, self.workers, crop=8)
        if self.peeks:
            self.peeked = iter(loader)
            next(self.peeked)
        return loader

    def step(self, ids, loss):
        if self.steps == self.save_at:
            barrier()
            os.kill(os.getpid(), 9)
        self.steps += 1
        self.note([ids, loss.item()])
        return loss

    def note(self, value):
        with open(f"{self.log}-{self.rank}", "a") as file:
            print(json.dumps(value), file=file)

    @property
    def checkpoint(self):
        return self.folder / "checkpoint"


def barrier():
    if distributed.is_initialized():
        distributed.barrier()


def collate(items):
    return {"ids": [item["id"] for item in items], "x": torch.stack([i["x"][:8] for i in items])}


class Model(torch.nn.Module):
    def __init__(self, run):
        super().__init__()
        torch.manual_seed(0)
        self.run, self.linear = run, torch.nn.Linear(4, 1)

    def forward(self, ids, x, **_):
        return {"loss": self.run.step(ids, (self.linear(x) - 1).square().mean())}


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)


def train_step(model, optimizer, batch, backward=torch.Tensor.backward):
    optimizer.zero_grad()
    backward(model(**batch)["loss"])
    optimizer.step()


def plain(run, kind=torch.utils.data.DataLoader):
    distributed.init_process_group("gloo")
    loader, model = run.loader(kind), torch.nn.parallel.DistributedDataParallel(Model(run))
    parts = {"model": model, "optimizer": optimizer_of(model), "loader": loader}
    first = 0
    if run.resumes:
        first, states = torch.load(run.checkpoint)
        for name, state in states.items():
            parts[name].load_state_dict(state)
    for epoch in range(first, EPOCHS):
        run.sampler.set_epoch(epoch)
        for batch in loader:
            train_step(model, parts["optimizer"], batch)
            if run.steps == run.save_at and not run.rank:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save((epoch, states), run.checkpoint)


def stateful(run):
    plain(run, StatefulDataLoader)


def trainer(run):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(run)

        def train_dataloader(self):
            return run.loader(StatefulDataLoader)

        def training_step(self, batch):
            return self.model(**batch)

        def validation_step(self, batch):
            run.note("validated")

        def configure_optimizers(self):
            return optimizer_of(self)

        def on_load_checkpoint(self, checkpoint):
            if run.moves:
                featstore.torch.move_to_ranks(checkpoint, self.trainer.world_size)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        run.folder, "checkpoint", every_n_train_steps=run.save_at or 10**6
    )
    lightning.Trainer(
        accelerator="cpu",
        devices=run.ranks,
        strategy="ddp" if run.ranks > 1 else "auto",
        max_epochs=EPOCHS,
        callbacks=[saver],
        use_distributed_sampler=not (run.own_loader and run.has_ranks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    ).fit(
        Module(),
        val_dataloaders=[0],
        ckpt_path=run.checkpoint.with_suffix(".ckpt") if run.resumes else None,
    )


def predictor(run):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(run)

        def predict_step(self, batch):
            self.model(**batch)

        def predict_dataloader(self):
            return run.loader()

    quiet = {"logger": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", devices=run.ranks, strategy="ddp", **quiet).predict(
        Module(), return_predictions=False
    )


def overfitter(run):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(run)

        def train_dataloader(self):
            return run.loader()

        def training_step(self, batch):
            run.note(batch["x"].tolist())
            return self.model(**batch)

        def configure_optimizers(self):
            return optimizer_of(self)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    lightning.Trainer(
        accelerator="cpu",
        devices=run.ranks,
        strategy="ddp",
        max_epochs=EPOCHS,
        overfit_batches=2,
        **quiet,
    ).fit(Module())


def evaluator(run):
    accelerator = accelerate.Accelerator(cpu=True)
    for batch in accelerator.prepare(run.loader()):
        run.note(batch["ids"])


def validator(run):
    """Lightning divides three unshuffled loaders, whose 13 batches the ranks cannot share."""

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(run)

        def validation_step(self, batch, batch_index, dataloader_idx):
            run.note([dataloader_idx, batch["ids"]])

    store = featstore.open(run.store)
    theirs = torch.utils.data.BatchSampler(torch.utils.data.SequentialSampler(store), 7, False)
    ours = featstore.BatchSampler(store.lengths, batch_size=7, shuffle=False)
    loaders = [featstore.torch.loader(store, sampler) for sampler in (ours, theirs, list(theirs))]
    quiet = {"logger": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=run.ranks, strategy="ddp", **quiet)
    trainer.validate(Module(), loaders, verbose=False)


def with_replacement(run):
    """Fabric deals out the draws of one array, so that each rank gets only one."""
    fabric = lightning.Fabric(accelerator="cpu", devices=run.ranks, strategy="ddp")
    fabric.launch()
    draws = torch.utils.data.WeightedRandomSampler([1], run.ranks)
    sampler = torch.utils.data.BatchSampler(draws, 1, False)
    loader = fabric.setup_dataloaders(
        featstore.torch.loader(featstore.open(run.store), sampler, crop=2)
    )
    run.note([batch["x"].tolist() for _ in range(4) for batch in loader])


def without_ranks(run):
    """Notes each loader's first batch in a process group, without ranks and with world_size=1."""
    distributed.init_process_group("gloo")
    store = featstore.open(run.store)
    dataset = featstore.torch.Dataset(store)

    def sampler(**options):
        return featstore.BatchSampler(store.lengths, batch_size=2, **options)

    makers = [
        lambda **ranks: store.batches(sampler(**ranks), crop=8),
        lambda **ranks: featstore.torch.loader(store, sampler(**ranks), crop=8),
        lambda **ranks: torch.utils.data.DataLoader(
            dataset, batch_sampler=sampler(**ranks), collate_fn=collate
        ),
        lambda **ranks: store.frame_batches(2, **ranks),
        lambda **ranks: featstore.torch.frame_loader(store, 2, **ranks),
    ]
    for make in makers:
        refused = make()
        try:
            len(refused)
            next(iter(refused))
        except featstore.UsageError as error:
            run.note([str(error), next(iter(make(world_size=1)))["x"].tolist()])
    run.note(next(iter(sampler(shuffle=False))))


def fabric(run):
    strategy = "ddp" if run.ranks > 1 else "auto"
    fabric = lightning.Fabric(accelerator="cpu", devices=run.ranks, strategy=strategy)
    fabric.launch()
    model = Model(run)
    model, optimizer = fabric.setup(model, optimizer_of(model))
    loader = fabric.setup_dataloaders(run.loader())
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    if run.resumes:
        fabric.load(run.checkpoint, state)
    for _ in passes(run, loader.state_dict()["epoch"]):
        for batch in loader:
            train_step(model, optimizer, batch, fabric.backward)
            if run.steps == run.save_at:
                fabric.save(run.checkpoint, state)


def remade(run, prepare):
    """Notes the passes of loaders that a framework gets anew for each, and of one that is left."""
    store = featstore.open(run.store)

    def make(**options):
        return featstore.torch.loader(store, batch_size=5, **options)

    def ids(loader, count=None):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", featstore.FeatstoreWarning)
            batches = [batch["ids"] for batch in islice(loader, count)]
        return [batches, any("Call set_epoch" in str(one.message) for one in caught)]

    if not run.rank:
        ids(make(world_size=1), 1)
    for _ in range(EPOCHS):
        run.note(ids(prepare(make())))
    kept = make(seed=0)
    run.note(ids(prepare(kept)))
    prepared = prepare(kept)
    run.note(ids(prepared, 3))
    run.note(ids(prepared))
    return store, make, ids


def remade_by_accelerate(run):
    accelerator = accelerate.Accelerator(cpu=True)
    _, make, ids = remade(run, accelerator.prepare)
    run.note(ids(accelerator.skip_first_batches(accelerator.prepare(make()), 2)))
    told = accelerator.prepare(make())
    told.set_epoch(0)
    run.note(ids(told))


def remade_by_fabric(run):
    strategy = "ddp" if run.ranks > 1 else "auto"
    fabric = lightning.Fabric(accelerator="cpu", devices=run.ranks, strategy=strategy)
    fabric.launch()
    store, _, _ = remade(run, fabric.setup_dataloaders)
    for _ in range(EPOCHS):
        frames = featstore.torch.frame_loader(store, 9, rank=run.rank, world_size=run.ranks)
        prepared = fabric.setup_dataloaders(frames, use_distributed_sampler=False)
        run.note(next(iter(prepared))["x"].tolist())


def passes(run, first):
    """For frameworks that count the passes themselves."""
    yield first
    while run.sampler.epoch < EPOCHS - 1:
        yield run.sampler.epoch + 1


def accelerated(run, is_stateful=False):
    config = accelerate.DataLoaderConfiguration(
        use_stateful_dataloader=is_stateful or run.is_stateful
    )
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    model, loader = Model(run), run.loader()
    if not is_stateful:
        accelerator.register_for_checkpointing(loader)
    model, optimizer, loader = accelerator.prepare(model, optimizer_of(model), loader)
    if run.resumes:
        accelerator.load_state(run.checkpoint)
    if run.resumes and is_stateful:
        loader.set_epoch(int((run.folder / "epoch").read_text()))
    for _ in passes(run, 0):
        for batch in loader:
            train_step(model, optimizer, batch, accelerator.backward)
            if run.steps == run.save_at:
                accelerator.save_state(run.checkpoint)
                (run.folder / "epoch").write_text(str(run.sampler.epoch))


def accelerated_stateful(run):
    accelerated(run, is_stateful=True)


def hugging_face(run):
    class OurTrainer(Trainer):
        def get_train_dataloader(self):
            return run.loader() if run.has_ranks else self.accelerator.prepare(run.loader())

    class Saver(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = run.steps == run.save_at

    arguments = TrainingArguments(
        run.folder,
        use_cpu=True,
        num_train_epochs=EPOCHS,
        learning_rate=0.01,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    OurTrainer(Model(run), arguments, callbacks=[Saver()]).train(run.resumes or None)


def main(run, rank, port):
    run.rank = rank
    if run.ranks > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": run.ranks, "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in place.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.multiprocessing.set_start_method("fork", force=True)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", featstore.FeatstoreWarning)
    try:
        globals()[run.framework](run)
    except featstore.UsageError as error:
        run.note({"error": str(error)})
    barrier()
