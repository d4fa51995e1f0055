//! What makes AMD's kernels fast and can be checked without a card: banks, and the order of tiles.

use std::collections::BTreeSet;

use hipwright::target::gpu::driver::Launch;

use super::{load, on_each, run_in_place};

const SOURCE: &str = concat!(
    "typedef int index_t;\ntypedef unsigned uindex_t;\n",
    include_str!("../../../kernels/types.hip"),
    include_str!("../../../kernels/amd.hip"),
    include_str!("../../../kernels/cores.hip"),
    include_str!("../../../kernels/cores_amd.hip"),
    include_str!("schedule.hip"),
);

fn run(kernel: &str, launch: Launch, words: &[u32]) -> Vec<u32> {
    let (device, module) = load(SOURCE);
    run_in_place(&device, &module.function(kernel).unwrap(), launch, words).unwrap()
}

#[test]
fn lanes_that_read_together_take_different_banks() {
    on_each(&["gfx942", "gfx950", "gfx1100", "gfx1201"], || {
        // The runs of four lanes, of each 32, that one cycle of a 16-byte read serves. They have to
        // cover all banks.
        let (wave, phases): (usize, &[&[usize]]) =
            match &*std::env::var("HIPWRIGHT_EMULATOR_ARCH").unwrap() {
                "gfx942" => (64, &[&[0, 5], &[1, 4], &[2, 7], &[3, 6]]),
                "gfx950" => (64, &[&[0, 3, 5, 6], &[1, 2, 4, 7]]),
                "gfx1100" => (32, &[&[0, 5], &[1, 4], &[2, 7], &[3, 6]]),
                _ => (32, &[&[0, 1], &[2, 3], &[4, 5], &[6, 7]]),
            };
        let chunks = run("banks", Launch::new(1, wave as u32), &[0; 192]);
        for half in chunks.chunks(64).flat_map(|panel| panel[..wave].chunks(32)) {
            for phase in phases {
                let (lanes, slots) =
                    (phase.iter().flat_map(|run| 4 * run..4 * run + 4), 4 * phase.len());
                let taken: BTreeSet<_> = lanes.map(|lane| half[lane] as usize % slots).collect();
                assert_eq!(taken.len(), slots, "{half:?}");
            }
        }
    });
}

#[test]
fn each_tile_has_one_block_and_each_die_neighbouring_tiles() {
    on_each(&["gfx942"], || {
        let order = |[batches, down, across]: [u32; 3]| {
            let blocks = batches * down * across;
            let words = [vec![down, across], vec![0; blocks as usize]].concat();
            run("tiles", Launch::new(blocks, 1), &words).split_off(2)
        };
        for grid in [[1, 1, 1], [1, 1, 7], [3, 5, 3], [2, 9, 11], [1, 17, 2]] {
            let mut tiles = order(grid);
            tiles.sort_unstable();
            assert!(tiles.into_iter().eq(0..grid.iter().product()), "{grid:?}");
        }
        // A die's first 16 blocks make a square, and so read only 8 strips of the operands.
        let tiles = order([1, 32, 32]);
        for die in 0..8 {
            let own = tiles[die..].iter().step_by(8).take(16);
            let strips: BTreeSet<_> =
                own.flat_map(|tile| [(0, tile / 32), (1, tile % 32)]).collect();
            assert_eq!(strips.len(), 8);
        }
    });
}
