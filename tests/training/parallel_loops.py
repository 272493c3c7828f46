"""Model-parallel loops. Each is correct, unless `fault` names a known mistake of its kind.

`Plain` with the same options is the `plain`.
"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel as Col
from torch.distributed.tensor.parallel import PrepareModuleInput, SequenceParallel, parallelize_module
from torch.distributed.tensor.parallel import RowwiseParallel as Row

VOCAB, DIM, HEAD, SEQ, LAYERS, EXPERTS = 36, 24, 4, 12, 4, 6


def batch(step):
    tokens = torch.randint(VOCAB, (24, SEQ + 1), generator=torch.Generator().manual_seed(step))
    return tokens[:, :-1], tokens[:, 1:]


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Attention(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(DIM, DIM, bias=bias) for _ in range(4))

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return self.o(self.attend(q, k, v).transpose(1, 2).flatten(2))

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Block(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(DIM), Attention(bias), nn.LayerNorm(DIM)
        self.mlp = nn.Sequential(nn.Linear(DIM, 2 * DIM, bias=bias), nn.GELU(), nn.Linear(2 * DIM, DIM, bias=bias))

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Exchange(torch.autograd.Function):
    """Sends the n-th slice to rank n. The gradients go back the same way."""

    @staticmethod
    def forward(context, slices):
        received = torch.empty_like(slices := slices.contiguous())
        dist.all_to_all_single(received, slices)
        return received

    @staticmethod
    def backward(context, gradient):
        return Exchange.apply(gradient)


class Experts(nn.Module):
    """Each token goes to its two best experts. Every expert has a place for each token, so none is dropped."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(DIM, EXPERTS, bias=False)
        self.experts = nn.ModuleDict({str(n): nn.Sequential(nn.Linear(DIM, DIM), nn.GELU()) for n in range(EXPERTS)})

    def forward(self, x):
        tokens, ranks = x.flatten(0, 1), EXPERTS // len(self.experts)
        scores, chosen = self.router(tokens).softmax(-1).topk(2)
        gates = scores.new_zeros(len(tokens), EXPERTS).scatter(1, chosen, scores).T[..., None]
        exchange = Exchange.apply if ranks > 1 else torch.clone
        received = exchange((tokens * (gates > 0)).unflatten(0, (ranks, -1)))
        outputs = torch.stack([expert(received[:, n]) for n, expert in enumerate(self.experts.values())], 1)
        return (exchange(outputs).flatten(0, 1) * gates).sum(0).view_as(x)


class Model(nn.Module):
    """A pipeline stage sets what it does not own to None."""

    def __init__(self, tied=False, bias=False, dropout=0.0, experts=False):
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.embed = nn.Embedding(VOCAB, DIM)
        self.layers = nn.ModuleDict({str(n): Block(bias) for n in range(LAYERS)})
        self.norm, self.head = nn.LayerNorm(DIM), nn.Linear(DIM, VOCAB, bias=False)
        nn.init.normal_(self.embed.weight, std=0.2)
        for layer in self.layers.values() if experts else ():
            layer.mlp = Experts()
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, x):
        x = self.dropout(self.embed(x)) if self.embed else x
        for layer in self.layers.values():
            x = layer(x)
        return self.head(self.norm(x)) if self.head else x


class Plain:
    """One process."""

    def __init__(self, setup, opt="sgd", clip=0.5, fault="", tied=False, bias=False, bf16=False, **options):
        self.setup, self.clip, self.fault, self.tied, self.bf16 = setup, clip, fault, tied, bf16
        self.group = None  # the ranks that need the same rows
        torch.manual_seed(0)
        self.model = self.make_model(tied, bias, options.pop("dropout", 0.0), options.pop("experts", False))
        self.parallelize(**options)
        self.how = StateDictOptions(flatten_optimizer_state_dict=True)  # else stages' groups collide
        params = self.model.parameters()
        self.optimizer = torch.optim.SGD(params, 0.1, 0.9) if opt == "sgd" else torch.optim.AdamW(params, 3e-3)

    make_model = Model

    @property
    def data_share(self):
        together = 1 if self.group is None else dist.get_world_size(self.group)
        return self.setup.rank // together, self.setup.world_size // together

    def parallelize(self, **_):
        pass

    def step(self, batches):
        self.optimizer.zero_grad()
        self.backward(batches)
        if self.clip:  # foreach raises on a mix of tensors and DTensors
            torch.nn.utils.clip_grads_with_norm_(self.model.parameters(), self.clip, self.grad_norm(), foreach=False)
        self.optimizer.step()

    def backward(self, batches):
        for inputs, targets in batches:
            with torch.autocast("cpu", torch.bfloat16, enabled=self.bf16):
                loss = loss_of(self.model(inputs), targets) / len(batches)
            loss.backward()

    def grad_norm(self):
        grads = (p.grad for p in self.model.parameters())
        return torch.stack([(g.full_tensor() if isinstance(g, DTensor) else g).norm() for g in grads]).norm()

    def weights(self):
        return self.model.state_dict()

    def state(self):
        return dict(
            zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer, options=self.how), strict=True)
        )

    def save(self, folder):
        dcp.save(self.state(), checkpoint_id=folder)

    def load(self, folder):
        dcp.load(state := self.state(), checkpoint_id=folder)
        loaded = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **loaded, options=self.how)


class TensorParallel(Plain):
    """`sp` adds sequence parallelism. With `tp=2`, FSDP2 spans the remaining ranks."""

    def parallelize(self, sp=False, tp=None):
        size, model = self.setup.world_size, self.model
        tp = min(tp or size, size)
        mesh = init_device_mesh("cpu", (size // tp, tp), mesh_dim_names=("dp", "tp"))
        self.group = mesh["tp"].get_group()
        between = Shard(1) if sp else Replicate()
        plan = {"embed": Row(input_layouts=Replicate(), output_layouts=between)}
        plan |= {"head": Col(input_layouts=between, output_layouts=Replicate())}
        plan |= {f"layers.*.{name}": Col() for name in ("attn.q", "attn.k", "attn.v")}
        plan |= {"layers.*.mlp.0": Col(input_layouts=between)}
        plan |= {f"layers.*.{name}": Row(output_layouts=between) for name in ("attn.o", "mlp.2")}
        if sp:
            plan["layers.*.attn"] = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
        if sp and self.fault != "norm_grads":  # left plain, a norm gets the gradient of this rank's tokens alone
            plan |= {name: SequenceParallel() for name in ("layers.*.norm1", "layers.*.norm2", "norm")}
        parallelize_module(model, mesh["tp"], plan)
        if self.tied:
            model.head.weight = model.embed.weight
        if self.fault == "other_masks":
            torch.manual_seed(self.setup.rank)
        if size > tp:
            for module in (*model.layers.values(), model):
                fully_shard(module, mesh=mesh["dp"])


class Pipeline(Plain):
    """A stage on each rank. Its weights() lists only that stage's."""

    def parallelize(self, schedule="GPipe", chunks=None):
        rank, size, model = self.setup.rank, self.setup.world_size, self.model
        self.first, self.last, self.group = rank == 0, rank == size - 1, dist.group.WORLD
        for number in range(LAYERS):
            if number * size // LAYERS != rank:
                del model.layers[str(number)]
        if not self.first:
            model.embed = None
        if not self.last:
            model.norm = model.head = None
        self.ends = dist.new_group([0, size - 1]) if self.tied and size > 1 else None
        stage = pipelining.PipelineStage(model, rank, size, self.setup.device)
        chunks = chunks or size * self.setup.micro_batches  # 1F1B needs as many as there are stages
        kind = getattr(pipelining, f"Schedule{schedule}")
        self.schedule = kind(stage, chunks, loss_fn=loss_of)

    def backward(self, batches):
        inputs, targets = map(torch.cat, zip(*batches, strict=True))  # the schedule cuts them itself
        self.schedule.step(*[inputs][: self.first], target=targets if self.last else None)
        if self.ends and (self.first or self.last) and self.fault != "tied_unsynced":
            dist.all_reduce((self.model.embed or self.model.head).weight.grad, group=self.ends)

    def grad_norm(self):
        copy = "head.weight" if self.ends else None
        square = sum(p.grad.square().sum() for name, p in self.model.named_parameters() if name != copy)
        if self.fault != "stage_clip":
            dist.all_reduce(square)
        return square.sqrt()


class ExpertParallel(Plain):
    """Each rank has its own rows and some of the experts. All else is replicated."""

    def parallelize(self):
        rank, size = self.setup.rank, self.setup.world_size
        for layer in self.model.layers.values():
            for number in range(EXPERTS):
                if number * size // EXPERTS != rank:
                    del layer.mlp.experts[str(number)]

    def backward(self, batches):
        super().backward(batches)
        for name, parameter in self.model.named_parameters():
            if "experts" not in name and not (self.fault == "router_local" and "router" in name):
                dist.all_reduce(parameter.grad)
            if not (self.fault == "experts_unscaled" and "experts" in name):
                parameter.grad /= self.setup.world_size

    def grad_norm(self):
        squares = {name: p.grad.square().sum() for name, p in self.model.named_parameters()}
        of_experts = sum(square for name, square in squares.items() if "experts" in name)
        dist.all_reduce(of_experts)
        return (of_experts + sum(square for name, square in squares.items() if "experts" not in name)).sqrt()


class ContextParallel(Plain):
    """Each rank has a stretch of every sequence, and gathers the keys and values of the others."""

    def parallelize(self):
        self.group = dist.group.WORLD
        for layer in self.model.layers.values():
            layer.attn.attend = self.attend

    def attend(self, q, k, v):
        rank, size = self.setup.rank, self.setup.world_size
        gathered = []
        for own in (k, v):
            parts = list(Exchange.apply(own.expand(size, *own.shape)))
            if self.fault == "gather_without_gradient":
                parts = [own if number == rank else part.detach() for number, part in enumerate(parts)]
            gathered.append(torch.cat(parts, dim=2))
        first = 0 if self.fault == "local_mask" else rank * q.shape[2]
        visible = torch.arange(SEQ) <= first + torch.arange(q.shape[2])[:, None]
        return F.scaled_dot_product_attention(q, *gathered, attn_mask=visible)

    def backward(self, batches):
        rank, size = self.setup.rank, self.setup.world_size
        super().backward([[tensor.chunk(size, dim=1)[rank] for tensor in batch] for batch in batches])
        for parameter in self.model.parameters():
            dist.all_reduce(parameter.grad)
            if self.fault != "summed":
                parameter.grad /= size


# For each fault: the loop, its options, the property that fails, and where the message must say that it begins.
FAULTS = {
    "norm_grads": (TensorParallel, {"sp": True}, "split", "layers.*.norm1"),
    "other_masks": (TensorParallel, {"dropout": 0.1}, "ranks", ""),
    "stage_clip": (Pipeline, {}, "split", "the clipping"),
    "tied_unsynced": (Pipeline, {"tied": True}, "split", "embed"),
    "experts_unscaled": (ExpertParallel, {"experts": True}, "split", "layers.*.mlp.experts"),
    "router_local": (ExpertParallel, {"experts": True}, "split", "layers.*.mlp.router"),
    "gather_without_gradient": (ContextParallel, {}, "split", "layers.3.attn"),
    "local_mask": (ContextParallel, {}, "split", "layers.0.attn"),
    "summed": (ContextParallel, {}, "split", "all gradients"),
}
