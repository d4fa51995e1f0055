//! What holds for a run as a whole.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use super::*;

/// A Winograd convolution, a softmax and a product with a varying operand, each of several tasks.
fn mixed_module() -> (Module, [Tensor; 1]) {
    let b = Builder::new();
    let image = convolve(&b, &[20.into(), 20.into()], &[32, 16, 3, 3], sliding(2, 1, 1, 1));
    let rows = b.softmax(b.merge(image, 2..4), &[2]).unwrap();
    let result = b.matmul(rows, b.transpose(rows)).unwrap();
    let image = Tensor::from_fn(&[2, 16, 20, 20], |at| (at as f32).sin() / 9.0).unwrap();
    (b.finish(vec![result]), [image])
}

#[test]
fn results_do_not_depend_on_the_number_of_threads() {
    let sums = |(shape, axes): (&[usize], &[usize])| {
        let b = Builder::new();
        let result = b.reduce(ReduceKind::Sum, input(&b, F32, shape.to_vec()), axes).unwrap();
        (b.finish(vec![result]), [Tensor::from_fn(shape, |at| (at as f32).sin()).unwrap()])
    };
    let reductions: [(&[usize], &[usize]); 5] = [
        (&[3000, 64], &[0]),
        (&[300, 256], &[1]),
        (&[2, 5000, 16], &[1]),
        (&[40, 9, 150], &[0, 2]),
        (&[70001], &[0]),
    ];
    for (module, inputs) in reductions.map(sums).into_iter().chain([mixed_module()]) {
        let [one, many] = [1, 5].map(|threads| {
            let compiled = cpu(Isa::available()[0], threads).compile(module.clone()).unwrap();
            run(&mut *compiled.runner().unwrap(), &module, &Sizes::new(), &inputs).unwrap()
        });
        assert!(one == many, "{module}");
    }
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it only counts, and leaves the rest to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_steady_run_allocates_nothing() {
    let (module, inputs) = mixed_module();
    let mut runner = cpu(Isa::available()[0], 1).compile(module.clone()).unwrap().runner().unwrap();
    let (inputs, mut outputs) =
        (inputs.map(Argument::from), [Tensor::zeros(F32, &[2, 32, 32]).unwrap().into()]);
    let [first, second] = [(); 2].map(|()| {
        let before = ALLOCATIONS.get();
        runner.enqueue(&Sizes::new(), &inputs, &mut outputs).unwrap();
        ALLOCATIONS.get() - before
    });
    assert!(first > 0 && second == 0, "{first} allocations, then {second}");
}

#[test]
fn a_wrong_number_of_threads_is_refused() {
    for threads in [0, MOST_THREADS + 1] {
        assert!(
            open(&CompileOptions { threads: Some(threads), ..CompileOptions::default() }).is_err()
        );
    }
}
