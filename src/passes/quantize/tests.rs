use super::super::testing::*;
use crate::check::{Tolerance, compare};
use crate::exec::{Executable, calibrate, create_param_map};
use crate::ir::{Program, Sliding};
use crate::target::{CompileOptions, EightBit, Quantization, Target};
use crate::tensor::Narrow;
use DType::{F64, I8, U8};

fn program(build: impl FnOnce(&Graph) -> Result<Value>) -> Program {
    let g = Graph::new();
    let result = build(&g).unwrap();
    g.optimize(vec![result]).0.into()
}

fn options(layers: Option<EightBit>, int4_weights: bool) -> CompileOptions {
    let quantization = Quantization { layers, int4_weights, ..Quantization::default() };
    CompileOptions { quantization, ..CompileOptions::default() }
}

fn calibrated(program: &Program, format: EightBit) -> CompileOptions {
    let mut options = options(Some(format), false);
    let batch = create_param_map(&Executable::compile(program, Target::Ref, &options).unwrap());
    options.quantization.ranges =
        calibrate(program, Target::Cpu, &options, [batch]).unwrap().into();
    options
}

/// The error's length over the result's, roughly.
fn loss(program: &Program, options: &CompileOptions) -> f64 {
    let [expected, found] = [Target::Ref, Target::Cpu].map(|target| {
        let executable = Executable::compile(program, target, options).unwrap();
        let arguments = create_param_map(&executable).unwrap();
        executable.context().unwrap().run(&arguments).unwrap()[0].to_host().unwrap()
    });
    let length = |x: &Tensor| x.scalars().map(|it| it.to_f64().powi(2)).sum::<f64>().sqrt();
    let cosine = compare(&expected, &found, Tolerance::default()).unwrap().cosine;
    (2.0 - 2.0 * cosine).max(0.0).sqrt() + (length(&found) / length(&expected) - 1.0).abs()
}

/// The operand type of each dot and convolution.
fn operand_types(module: &Module) -> Vec<DType> {
    let products = module.instructions().map(|(_, it)| it);
    let products = products.filter(|it| matches!(it.op, Op::Dot | Op::Convolution { .. }));
    products.map(|it| module.ty(it.inputs[0]).dtype).collect()
}

fn on_cpu(program: &Program, options: &CompileOptions) -> Module {
    let backend = Target::Cpu.open(options).unwrap();
    crate::passes::optimize(&program.main, &*backend, &mut |_, _| {}).unwrap()
}

fn padded_convolution(g: &Graph, x: Value, weights: Value, groups: usize) -> Result<Value> {
    let sliding = Sliding { stride: 1, dilation: 1, before: 1.into(), after: 1.into() };
    g.instruction(Op::Convolution { sliding: vec![sliding; 2], groups }, &[x, weights])
}

/// Powers of two from 1 up, along an axis.
fn uneven(g: &Graph, count: usize, axis: usize, rank: usize) -> Result<Value> {
    g.along(g.literal(Tensor::from_fn(&[count], |at| (1 << (at % 12)) as f32)?), axis, rank)
}

#[test]
fn each_format_loses_what_its_bits_allow() {
    let dot =
        |dtype| program(|g| g.matmul(g.input(dtype, &[2, 5, 64]), g.weights(dtype, &[64, 24])));
    let convolution = |groups: usize| {
        program(|g| {
            let weights = g.weights(F32, &[12, 16 / groups, 3, 3])?;
            padded_convolution(g, g.input(F32, &[2, 16, 5, 4])?, weights, groups)
        })
    };
    for layer in [dot(F32), dot(F16), convolution(1), convolution(2)] {
        for (format, expected) in [(EightBit::Int8, 1e-3..1e-2), (EightBit::Fp8, 1e-2..6e-2)] {
            for options in [options(Some(format), false), calibrated(&layer, format)] {
                let loss = loss(&layer, &options);
                assert!(expected.contains(&loss), "{format} loses {loss}\n{}", layer.main);
            }
        }
        assert_eq!(operand_types(&on_cpu(&layer, &options(Some(EightBit::Int8), false))), [I8]);
    }
    assert!((2e-2..1e-1).contains(&loss(&dot(F32), &options(None, true))));
}

#[test]
fn small_output_channels_keep_their_precision() {
    let layer = program(|g| {
        let weights = g.mul(g.weights(F32, &[32, 12]), uneven(g, 12, 1, 2));
        g.div(g.abs(g.matmul(g.input(F32, &[9, 32]), weights)), uneven(g, 12, 1, 2))
    });
    assert!(loss(&layer, &options(Some(EightBit::Int8), false)) < 1e-2);
}

#[test]
fn calibration_evens_out_input_channels_and_leaves_nothing_to_measure() {
    let layer = program(|g| {
        let x = g.mul(g.input(F32, &[40, 48]), g.min(uneven(g, 48, 1, 2), 64));
        g.matmul(x, g.div(g.weights(F32, &[48, 16]), g.min(uneven(g, 48, 0, 2), 64)))
    });
    let (measuring, calibrated) =
        (options(Some(EightBit::Int8), false), calibrated(&layer, EightBit::Int8));
    assert!(loss(&layer, &calibrated) < loss(&layer, &measuring) / 2.0);
    assert!(names(&on_cpu(&layer, &measuring)).contains("reduce_max"));
    assert!(!names(&on_cpu(&layer, &calibrated)).contains("reduce_max"));
}

#[test]
fn calibration_refuses_no_data_and_infinite_data() {
    let layer = program(|g| g.matmul(g.div(g.input(F32, &[3, 8]), 0), g.weights(F32, &[8, 8])));
    let options = CompileOptions::default();
    let batch = create_param_map(&Executable::compile(&layer, Target::Ref, &options).unwrap());
    for (batches, cause) in [(vec![], "no calibration data"), (vec![batch], "not finite")] {
        let error = calibrate(&layer, Target::Cpu, &options, batches).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn sensitive_products_stay_wide() {
    let dot = |dtype, depth: usize| {
        program(|g| g.matmul(g.input(dtype, &[2, depth]), g.weights(dtype, &[depth, 1])))
    };
    for wide in [
        dot(F64, 32),
        dot(F32, 4),
        dot(F32, 140_001),
        program(|g| g.matmul(g.input(F32, &[4, 32]), g.input(F32, &[32, 4]))),
        program(|g| g.convolution(g.input(F32, &[1, 3, 8, 8]), &[8, 3, 3, 3])),
    ] {
        let quantized = on_cpu(&wide, &options(Some(EightBit::Int8), true));
        assert_eq!(names(&quantized), names(&on_cpu(&wide, &options(None, false))));
    }
}

/// As `DequantizeLinear` is imported, with parameters of this shape.
fn dequantized(g: &Graph, codes: Result<Value>, parameters: &[usize]) -> Result<Value> {
    let codes = codes?;
    let zero = g.cast(g.weights(g.dtype(codes), parameters), F32);
    g.mul(g.sub(g.cast(codes, F32), zero), g.mul(g.weights(F32, parameters), 0.01))
}

fn types_after_passes(build: impl FnOnce(&Graph) -> Result<Value>) -> Vec<DType> {
    let g = Graph::new();
    let result = build(&g).unwrap();
    operand_types(&g.checked(vec![result]))
}

#[test]
fn dequantised_operands_multiply_as_codes() {
    let transposed = types_after_passes(|g| {
        let x = dequantized(g, g.symbolic(U8, &[Dim::symbol("n"), 3.into(), 8.into()]), &[]);
        g.matmul(x, g.transpose(dequantized(g, g.weights(I8, &[5, 8]), &[5, 1])))
    });
    assert_eq!(transposed, [I8]);
    let both_vary = types_after_passes(|g| {
        let [x, y] = [[2, 3, 8], [2, 8, 3]].map(|it| dequantized(g, g.input(I8, &it), &[]));
        g.matmul(x, y)
    });
    assert_eq!(both_vary, [I8]);
    let convolution = types_after_passes(|g| {
        let weights = dequantized(g, g.weights(U8, &[6, 2, 3, 3]), &[6, 1, 1, 1])?;
        padded_convolution(g, dequantized(g, g.input(U8, &[2, 4, 5, 5]), &[])?, weights, 2)
    });
    assert!(convolution.iter().all(|&dtype| dtype == I8));
}

#[test]
fn attention_on_codes_is_fused_unless_its_weights_are_quantised_too() {
    let attention = |rounds_weights: bool| {
        on_gpu("gfx942", |g| {
            let [q, k, v] = [(); 3].map(|()| dequantized(g, g.input(I8, &[1, 2, 5, 16]), &[]));
            let mut weights = g.softmax(g.mul(g.matmul(q, g.transpose(k)), 0.25), &[3])?;
            if rounds_weights {
                let codes = g.cast(g.round(g.mul(weights, 255)), U8);
                weights = g.mul(g.cast(codes, F32), 1.0 / 255.0)?;
            }
            g.matmul(weights, v)
        })
    };
    assert!(names(&attention(false)).ends_with("attention"), "{}", attention(false));
    assert_eq!(operand_types(&attention(true)), [I8, I8]);
}

#[test]
fn other_dequantised_operands_stay_floats() {
    let dot = |depth, x: &[usize], w: &[usize]| {
        types_after_passes(|g| {
            let x = dequantized(g, g.input(I8, &[3, depth]), x);
            g.matmul(x, dequantized(g, g.weights(I8, &[depth, 4]), w))
        })
    };
    assert_eq!(dot(8, &[8], &[]), [F32]);
    assert_eq!(dot(8, &[], &[8, 1]), [F32]);
    assert_eq!(dot(34_000, &[], &[]), [F32]);
    let fractional_zero = types_after_passes(|g| {
        let x = g.sub(g.cast(g.input(I8, &[3, 8]), F32), 0.5);
        g.matmul(x, dequantized(g, g.weights(I8, &[8, 4]), &[]))
    });
    assert_eq!(fractional_zero, [F32]);
}

#[test]
fn a_packed_dot_and_its_decomposition_agree() {
    for count in [3, 4] {
        let ops = optimized(|g| {
            let [x, scales] = [g.input(F32, &[2, 3, 12])?, g.weights(F32, &[5, 3])?];
            let zeros = g.and(g.weights(U8, &[5, 3]), 15)?;
            g.instruction(Op::PackedDot, &[x, g.weights(U8, &[5, 3, 2])?, scales, zeros][..count])
        });
        assert!(ops.ends_with(" dot"), "{ops}");
    }
}

/// The operations that a GPU would get, which are checked on the reference.
fn on_gpu(architecture: &str, build: impl FnOnce(&Graph) -> Result<Value>) -> Module {
    let options = CompileOptions { arch: Some(architecture.into()), ..CompileOptions::default() };
    let g = Graph::new();
    let result = build(&g).unwrap();
    g.checked_for(vec![result], &*Target::Gpu.open(&options).unwrap())
}

#[test]
fn dequantised_fp8_multiplies_as_codes_where_there_are_instructions() {
    for (architecture, narrow, dtype) in [
        ("gfx942", Narrow::Float8E4M3, DType::F8),
        ("gfx942", Narrow::Float8E4M3Fnuz, F32),
        ("gfx90a", Narrow::Float8E4M3, F32),
    ] {
        let module = on_gpu(architecture, |g| {
            let real = |codes| g.mul(g.minifloat_value(g.and(codes, 0xbf)?, narrow), 0.5);
            g.matmul(real(g.input(U8, &[3, 16])), real(g.weights(U8, &[16, 4])))
        });
        assert_eq!(operand_types(&module), [dtype]);
    }
}

#[test]
fn dequantised_weights_are_packed_if_they_have_4_bits_and_blocks_along_the_sum() {
    let is_packed = |dtype: DType, codes: std::ops::Range<i8>, axis: usize, transposed: bool| {
        let module = on_gpu("gfx942", |g| {
            let mut rng = fastrand::Rng::with_seed(0);
            let mut codes = |shape: &[usize]| {
                g.literal(
                    Tensor::from_fn(shape, |_| rng.i8(codes.clone()))?.reinterpret(dtype, shape)?,
                )
            };
            let blocks = if axis == 0 { [2, 64] } else { [64, 2] };
            let zeros = g.cast(g.repeat(codes(&blocks), axis, 32), F32);
            let scales = g.repeat(g.mul(g.weights(F32, &blocks), 0.1), axis, 32);
            let real = g.mul(g.sub(g.cast(codes(&[64, 64]), F32), zeros), scales);
            g.matmul(g.input(F32, &[2, 3, 64]), if transposed { g.transpose(real) } else { real })
        });
        names(&module).replace("reshape ", "") == "packed_dot"
    };
    assert!(is_packed(I8, -8..8, 0, false) && is_packed(U8, 0..16, 1, true));
    assert!(!is_packed(I8, -9..8, 0, false) && !is_packed(U8, 0..16, 1, false));
}

#[test]
fn a_depthwise_convolution_of_codes_is_exact_in_floats_unless_it_is_long() {
    let types = |taps: usize| {
        types_after_passes(|g| {
            let weights = dequantized(g, g.weights(U8, &[4, 1, 1, taps]), &[4, 1, 1, 1])?;
            padded_convolution(g, dequantized(g, g.input(U8, &[1, 2, 2, 260]), &[])?, weights, 2)
        })
    };
    assert_eq!(types(3), [F32]);
    assert!(types(259).iter().all(|&dtype| dtype == I8));
}

#[test]
fn a_depthwise_convolution_of_bare_codes_is_left_alone() {
    let ops = optimized(|g| {
        let weights = g.cast(g.weights(I8, &[4, 1, 1, 3]), F32)?;
        padded_convolution(g, g.cast(g.input(I8, &[1, 2, 2, 9]), F32)?, weights, 2)
    });
    assert_eq!(ops, "convert convolution");
}
