"""Diffuse bounces in closed meshes against Mitsuba, with all cores allowed.

Both count the hits on each face, and Mitsuba computes no standard errors. Each answer is checked
against the faces' areas. Mitsuba is skipped if it cannot run: on a CPU it needs LLVM's shared
library (see DRJIT_LIBLLVM_PATH).
"""

import sys
import time
from types import SimpleNamespace

import gpusample as gs
from benchmarks.meshes import bounces
from benchmarks.suites import create_device_parser, run_suites
from benchmarks.timing import Table, format_duration, run_probe
from tests.support import rays

#: The unit of length and the distance from the origin, in that unit, of each part of a leak count.
PLACEMENTS = ((1, 0), (1e-9, 0), (1e6, 0), (1, 3000))


def measure_bounces(options):
    table = Table("Diffuse bounces with a tally for each face", budget_seconds=1)
    bounce_count = options.bounces or (1e9 if options.device == "cuda" else 5e6)
    for face_count in bounces.FACE_COUNTS:
        bounces.compare_bounces(table, face_count, bounce_count, options.device)
    print(
        "\n### Million bounces per second, and lost walks\n\n"
        "| Work | gpusample | Lost | Mitsuba | Lost |\n|---|--:|--:|--:|--:|"
    )
    for row in table.rows:
        cells = (
            f"{row['bounces_per_second'][name] / 1e6:.3g} | {row['lost_walks'][name]}"
            if name in row["seconds"]
            else "|"
            for name in ("gpusample", "Mitsuba")
        )
        print(f"| {row['work']} | {' | '.join(cells)} |")
    return table


def measure_build(options):
    print(
        "\n### From arrays to the float32 tables, in a new process\n\n"
        "| Faces | Time | Peak memory | Tables |\n|--:|--:|--:|--:|"
    )
    rows = []
    for face_count in bounces.FACE_COUNTS:
        row = run_probe("benchmarks.meshes.probe", face_count)
        sizes = " | ".join(f"{row[key] / 2**20:.1f} MiB" for key in ("peak_bytes", "table_bytes"))
        print(f"| {row['face_count']:,} | {format_duration(row['seconds'])} | {sizes} |")
        rows.append(row)
    return SimpleNamespace(rows=rows)


def measure_leaks(options):
    star_vertices, star_faces = rays.build_star()
    meshes = {
        "torus": rays.build_torus(10**4),
        "star with T-junctions": rays.split_edges(rays.rotate_obliquely(star_vertices), star_faces),
    }
    part_count = len(meshes) * len(PLACEMENTS)
    walk_count = -(-int(options.leak_bounces) // (part_count * bounces.BOUNCES_PER_WALK))
    print(
        f"\n### Walks lost in {part_count * walk_count * bounces.BOUNCES_PER_WALK:,} bounces, "
        "float32\n\n| Mesh | Unit | Offset | Time | Lost |\n|---|--:|--:|--:|--:|"
    )
    sampler, rows = gs.Sampler(1, device=options.device, dtype="float32"), []
    for name, (vertices, faces) in meshes.items():
        for unit, offset in PLACEMENTS:
            mesh, start_time = gs.Mesh((vertices + offset) * unit, faces), time.perf_counter()
            result = rays.simulate_bounces(sampler, mesh, walk_count, bounces.BOUNCES_PER_WALK)
            seconds, lost_count = time.perf_counter() - start_time, rays.count_lost_walks(result)
            print(
                f"| {name} | {unit:g} | {offset} | {format_duration(seconds)} | {lost_count} |",
                flush=True,
            )
            rows.append({"work": name, "unit": unit, "offset": offset, "lost_walks": lost_count})
    if lost_count := sum(row["lost_walks"] for row in rows):
        raise AssertionError(f"{lost_count} walks left a closed mesh")
    return SimpleNamespace(rows=rows)


SUITES = (measure_bounces, measure_build, measure_leaks)


def main():
    parser = create_device_parser()
    parser.add_argument(
        "--bounces",
        type=float,
        metavar="N",
        help="the bounces of each timed job (default: 5e6 on a CPU, 1e9 on a GPU)",
    )
    parser.add_argument(
        "--leak-bounces",
        type=float,
        default=1e7,
        metavar="N",
        help="the bounces of the leaks suite in all, such as 1e9 (default: 1e7)",
    )
    return run_suites(__doc__, SUITES, parser)


if __name__ == "__main__":
    sys.exit(main())
