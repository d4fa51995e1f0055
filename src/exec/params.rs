//! MIGraphX's helpers for making the arguments of a run.

use super::{Executable, ParameterMap};
use crate::Result;
use crate::inputs::{sizes_from_shapes, unknown_sizes};
use crate::ir::{SizeRange, Sizes};
use crate::target::Argument;

/// Generated arguments for every parameter, in the memory where the program expects them.
///
/// ```
/// use hipwright::exec::{Executable, create_param_map};
/// use hipwright::target::get_target;
///
/// let program = hipwright::onnx::load("models/example.onnx".as_ref(), &Default::default())?;
/// let executable = Executable::compile(&program, get_target(false), &Default::default())?;
/// let results = executable.context()?.run(&create_param_map(&executable)?)?;
/// assert_eq!(results[0].shape(), [1, 10]);
/// # Ok::<(), hipwright::Error>(())
/// ```
pub fn create_param_map(executable: &Executable) -> Result<ParameterMap> {
    let mut map = ParameterMap::new();
    fill_param_map(&mut map, executable).map(|()| map)
}

/// Keeps the arguments in `map` and generates the rest, as [`crate::inputs`] describes. Then it
/// uploads those on the host, unless the program takes host buffers.
///
/// A symbolic size takes its value from the given arguments, or else from its range, or is 1.
pub fn fill_param_map(map: &mut ParameterMap, executable: &Executable) -> Result<()> {
    fill_param_map_at(map, executable, &Sizes::new())
}

/// As [`fill_param_map`], with values for sizes that the arguments do not give.
pub(crate) fn fill_param_map_at(
    map: &mut ParameterMap,
    executable: &Executable,
    sizes: &Sizes,
) -> Result<()> {
    let (generators, mut sizes) = (&executable.0.generators, sizes.clone());
    sizes.extend(sizes_from_shapes(generators, |name| Some(map.get(name)?.shape())));
    for symbol in unknown_sizes(generators, &sizes) {
        let size = executable.0.ranges.get(&symbol).map_or(1, SizeRange::default_size);
        sizes.insert(symbol, size.try_into().unwrap_or(i64::MAX));
    }
    for generator in generators {
        if !map.contains_key(generator.name()) {
            map.insert(generator.name().into(), generator.generate(&sizes)?.into());
        }
    }
    for argument in map.values_mut().filter(|_| executable.0.takes_device_buffers()) {
        if let Argument::Host(tensor) = argument {
            *argument = executable.backend().upload(tensor)?;
        }
    }
    Ok(())
}
