//! Layers that run together, a band at a time.

use super::super::bands::Chain;
use super::super::binder::Binder;
use super::*;

fn layer(b: &Builder, x: Value, outputs: usize, window: usize, stride: usize) -> Result<Value> {
    let channels = b.shape(x)[1].constant().unwrap() as usize;
    let groups = if window == 1 { 1 } else { channels };
    let op = Op::Convolution { sliding: sliding(2, stride, 1, window / 2), groups };
    let sums =
        b.instruction(op, &[x, weight(b, F32, &[outputs, channels / groups, window, window])]);
    b.min(b.max(sums, -4.0), 4.0)
}

/// Widens two images, convolves them depthwise, and narrows them. Gives each layer's result.
fn bottleneck(b: &Builder, height: usize, stride: usize) -> [Value; 3] {
    let image = b.move_axis(input(b, F32, [2, height, 30, 32]), 3, 1).unwrap();
    let wide = layer(b, image, 72, 1, 1).unwrap();
    let mixed = b.abs(layer(b, wide, 72, 3, stride)).unwrap();
    [wide, mixed, layer(b, mixed, 3, 1, 1).unwrap()]
}

/// The number of steps in each chain.
fn chains(module: &Module, threads: usize) -> Vec<usize> {
    let (cpu, sizes, mut plan) =
        (cpu(Isa::available()[0], 1), Sizes::new(), plan::plan(module).unwrap());
    let weights = weights::pack(&mut plan, &cpu).unwrap();
    let elements =
        Vec::from_iter(plan.buffers.iter().map(|buffer| buffer.elements.estimate() as usize));
    let binder = Binder {
        is_eager: true,
        plan: &plan,
        sizes: &sizes,
        elements: &elements,
        passed: &[],
        isa: cpu.isa,
        threads,
    };
    Chain::find(&weights, &binder).unwrap().iter().map(|chain| chain.steps.len()).collect()
}

#[test]
fn bands_give_the_same_bits_as_whole_layers() {
    for (stride, lengths) in [(1, [3]), (2, [2])] {
        let b = Builder::new();
        let [.., result] = bottleneck(&b, 41, stride);
        let module = b.finish(vec![result]);
        let image = [Tensor::from_fn(&[2, 41, 30, 32], |at| (at as f32).sin()).unwrap()];
        assert_eq!((chains(&module, 2), chains(&module, 3)), (lengths.into(), vec![]));
        let [one, two, whole] = [1, 2, 3].map(|threads| {
            let compiled = cpu(Isa::available()[0], threads).compile(module.clone()).unwrap();
            run(&mut *compiled.runner().unwrap(), &module, &Sizes::new(), &image).unwrap()
        });
        assert!(one == whole && two == whole);
    }
}

#[test]
fn a_value_that_is_small_or_read_elsewhere_ends_a_chain() {
    let chains_of = |height, outputs: &dyn Fn(&Builder, [Value; 3]) -> Vec<Value>| {
        let b = Builder::new();
        let outputs = outputs(&b, bottleneck(&b, height, 1));
        chains(&b.finish(outputs), 1)
    };
    assert_eq!(chains_of(20, &|_, [.., last]| vec![last]), [3]);
    assert_eq!(chains_of(20, &|_, [wide, _, last]| vec![wide, last]), [2]);
    assert_eq!(
        chains_of(20, &|b, [_, mixed, last]| vec![last, layer(b, mixed, 5, 1, 1).unwrap()]),
        [2]
    );
    assert_eq!(chains_of(5, &|_, [.., last]| vec![last]), [0; 0]);
}
