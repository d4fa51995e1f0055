//! The emulator passes a correct kernel and catches the same kernel with one mistake.

use hipwright::target::gpu::driver::{Device, Launch};
use hipwright::{ErrorKind, Result};

use super::{load, on_each, run_in_place};
use crate::command::assert_holds;

const ALL: &[&str] = &["gfx942", "gfx1100", "sm_90a"];
const THREADS: u32 = 256;

/// Requires the right kernel to turn each index `i` into `expected(i)`, and runs the wrong one.
fn with_mistake(kernel: &str, expected: impl Fn(u32) -> u32) -> Result<bool> {
    let run = |mistake: bool| {
        let (device, module) =
            load(&format!("#define MISTAKE {mistake}\n{}", include_str!("faults.hip")));
        let indices: Vec<_> = (0..THREADS).collect();
        run_in_place(&device, &module.function(kernel)?, Launch::new(1, THREADS), &indices)
    };
    let expected: Vec<_> = (0..THREADS).map(expected).collect();
    assert_eq!(run(false).unwrap(), expected);
    run(true).map(|found| found == expected)
}

fn assert_wrong_result(kernel: &str, expected: impl Fn(u32) -> u32) {
    assert!(!with_mistake(kernel, expected).unwrap(), "the mistake went unnoticed");
}

fn assert_fault(kernel: &str, expected: impl Fn(u32) -> u32, parts: &[&str]) {
    let error = with_mistake(kernel, expected).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DeviceLost);
    assert_holds(&error.to_string(), &[&[kernel], parts].concat());
}

#[test]
fn a_dropped_barrier_changes_the_result() {
    on_each(ALL, || assert_wrong_result("reverse", |i| THREADS - 1 - i));
}

#[test]
fn a_swapped_lane_changes_the_result() {
    on_each(ALL, || {
        let wave = Device::open(0).unwrap().facts().wave_size as u32;
        assert_wrong_result("sum_waves", |i| (0..wave).map(|lane| i / wave * wave + lane).sum());
    });
}

#[test]
fn a_read_past_the_end_is_a_fault() {
    let expected = |i| if i == 0 { THREADS - 1 } else { i };
    on_each(ALL, || {
        assert_fault("read_last", expected, &["offset 1024 of a buffer of 1024 bytes"])
    });
}

#[test]
fn a_misaligned_vector_is_a_fault() {
    on_each(ALL, || assert_fault("read_vector", |i| if i == 0 { 4 } else { i }, &["misaligned"]));
}

#[test]
fn a_write_past_shared_memory_is_a_fault() {
    on_each(ALL, || assert_fault("write_shared", |_| 0, &["past 1024 bytes of shared memory"]));
}

#[test]
fn a_deadlock_says_who_waits_for_what() {
    on_each(ALL, || assert_fault("diverge", |i| i ^ 1, &["deadlock", "at a shuffle", "barrier"]));
}

#[test]
fn a_copy_read_too_early_changes_the_result() {
    on_each(&["sm_90a"], || assert_wrong_result("copy_async", |i| i + 1));
}

#[test]
fn a_direct_load_read_too_early_changes_the_result() {
    on_each(&["gfx942"], || assert_wrong_result("load_directly", |i| THREADS - 1 - i));
}

#[test]
fn a_wrong_byte_count_is_a_deadlock() {
    on_each(&["sm_90a"], || {
        assert_fault("copy_bulk", |i| THREADS - 1 - i, &["deadlock", "and 16 bytes"])
    });
}
