//! A model's inputs and outputs as the bindings report them, which outlive its weights.

use std::collections::BTreeMap;

use crate::ir::{Dim, Metadata, Port, Program, SYMBOL_LIMIT, SizeRange, Sizes, Symbol, Type};

/// One input or output, with its type if it is one tensor whose type is known before a run.
#[derive(Clone, Debug)]
pub struct Signature {
    pub port: Port,
    pub ty: Option<Type>,
}

#[derive(Clone, Debug)]
pub struct Interface {
    pub inputs: Vec<Signature>,
    pub outputs: Vec<Signature>,
    /// The inputs that a run may leave out.
    pub defaults: Vec<Signature>,
    pub metadata: Metadata,
    /// Every symbol of the inputs. One without a range counts as 1, as it does in MIGraphX.
    ranges: BTreeMap<Symbol, SizeRange>,
}

impl Interface {
    pub fn of(program: &Program) -> Self {
        let Program { main, ports, pending, .. } = program;
        let inputs = || main.parameters().map(|(.., ty)| ty);
        let outputs = main.outputs().iter().filter(|_| pending.is_none()).map(|&it| main.ty(it));
        let symbols = Dim::symbols(inputs().flat_map(|ty| &ty.shape));
        let mut ranges = BTreeMap::from_iter(symbols.into_iter().map(|it| (it, range(1, 1))));
        ranges.extend(program.ranges.clone());
        Self {
            inputs: signatures(&ports.inputs, inputs()),
            outputs: signatures(&ports.outputs, outputs),
            defaults: ports
                .defaults
                .iter()
                .cloned()
                .map(|(port, ty)| Signature { port, ty: Some(ty) })
                .collect(),
            metadata: program.metadata.clone(),
            ranges,
        }
    }

    /// The lengths that an axis has at the two ends of the inputs' ranges.
    pub fn range_of(&self, dim: &Dim) -> SizeRange {
        if let Some(known) = dim.as_symbol().and_then(|symbol| self.ranges.get(symbol)) {
            return known.clone();
        }
        let at = |end: fn(&SizeRange) -> usize| {
            let ends = self.ranges.iter().map(|(symbol, it)| (symbol.clone(), end(it) as i64));
            dim.evaluate_extent(&Sizes::from_iter(ends)).ok()
        };
        match at(|it| it.min).zip(at(|it| it.max)) {
            Some((a, b)) => range(a.min(b), a.max(b)),
            None => range(0, SYMBOL_LIMIT as usize),
        }
    }

    /// MIGraphX's parameters: the inputs, then with `with_outputs` one for each output whose shape
    /// is fixed, through which the caller may pass its buffer.
    pub fn parameters(&self, with_outputs: bool) -> Vec<(String, &Signature)> {
        let is_fixed =
            |dim: &Dim| matches!(self.range_of(dim), SizeRange { min, max, .. } if min == max);
        let has_buffer =
            |it: &&Signature| it.ty.as_ref().is_some_and(|ty| ty.shape.iter().all(is_fixed));
        let inputs = self.inputs.iter().map(|input| (input.port.name.clone(), input));
        let outputs =
            self.outputs.iter().enumerate().filter(|(_, it)| with_outputs && has_buffer(it));
        inputs
            .chain(outputs.map(|(position, output)| (output_parameter(position), output)))
            .collect()
    }
}

fn range(min: usize, max: usize) -> SizeRange {
    SizeRange { min, max, optimals: Vec::new() }
}

/// `types` are those of the ports' tensors, in order.
fn signatures<'a>(ports: &[Port], mut types: impl Iterator<Item = &'a Type>) -> Vec<Signature> {
    let signature = |port: &Port| {
        let ty = types.by_ref().take(port.tensors).last().filter(|_| !port.is_sequence);
        Signature { port: port.clone(), ty: ty.cloned() }
    };
    ports.iter().map(signature).collect()
}

const OUTPUT_PREFIX: &str = "main:#output_";

fn output_parameter(position: usize) -> String {
    match position {
        ..10 => format!("{OUTPUT_PREFIX}{position}"),
        _ => format!("{OUTPUT_PREFIX}:{position:05}"),
    }
}

/// The output that one of MIGraphX's parameters, such as `main:#output_0`, stands for.
pub fn output_position(parameter: &str) -> Option<usize> {
    let digits = parameter.strip_prefix(OUTPUT_PREFIX)?.trim_start_matches(':');
    digits.parse::<u16>().ok().map(usize::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outputs_have_migraphx_s_names() {
        for (position, name) in [(9, "main:#output_9"), (10, "main:#output_:00010")] {
            assert_eq!(
                (&*output_parameter(position), output_position(name)),
                (name, Some(position))
            );
        }
        assert_eq!(output_position("output_0"), None);
    }
}
