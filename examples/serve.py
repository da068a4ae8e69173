"""Reserve hosts once, then run, edit the code and run again without queueing or importing torch.

    python examples/serve.py
    python examples/serve.py --scheduler slurm -o partition=gpu -o time=30 --nodes 2 --ranks 4

It trains a copy of digits.py, swaps the activation function in that copy, and trains again.
"""

import argparse
import shutil
from pathlib import Path

import torchcrew as tc


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/serve"))
    parser.add_argument("--scheduler", choices=["local", "slurm", "pbs"], default="local")
    parser.add_argument("-o", "--option", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--ranks", type=int, default=2, help="on each node")
    parser.add_argument("--epochs", type=int, default=5)
    return parser.parse_args()


def main():
    args = parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    script = Path(shutil.copy(Path(__file__).with_name("digits.py"), args.out))
    torchrun = ["torchrun", f"--nnodes={args.nodes}", f"--nproc-per-node={args.ranks}"]
    command = [*torchrun, str(script), f"--epochs={args.epochs}"]
    options = dict(option.split("=", 1) for option in args.option)

    with tc.serve(command, args.scheduler, options, state_path=args.out / "job.json") as job:
        job.run_spmd([*command, f"--out={args.out / 'relu'}"])
        script.write_text(script.read_text().replace("nn.ReLU()", "nn.Tanh()"))  # Your editor.
        job.run_spmd([*command, f"--out={args.out / 'tanh'}"])

    for name in ("relu", "tanh"):
        *_, accuracy = tc.History.load(args.out / name)["val/accuracy"].values()
        print(f"{name}: {accuracy:.1%} held-out accuracy")
    print(f"Compare them: torchcrew report {args.out / 'relu'} {args.out / 'tanh'}")


if __name__ == "__main__":
    main()
