//! Shapes, ranges of lengths, and lists of both.

use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::slice;

use hipwright::ir::SizeRange;
use hipwright::onnx::ElementType;
use hipwright::session::{Interface, Signature};
use hipwright::tensor::{Narrow, dense_strides, strided_bytes, strided_offset};
use hipwright::{DType, Error, Result};

use crate::call::{Out, Status, Text, answer, create, element, given, guard, handle, list, put};

/// `migraphx_shape_datatype_t`, from 1 onwards.
const TYPES: [ElementType; 17] = {
    use DType::*;
    use ElementType::{Narrow as Stored, Plain};
    [
        Plain(Bool),
        Plain(F16),
        Plain(F32),
        Plain(F64),
        Plain(U8),
        Plain(I8),
        Plain(U16),
        Plain(I16),
        Plain(I32),
        Plain(I64),
        Plain(U32),
        Plain(U64),
        Stored(Narrow::Float8E4M3Fnuz),
        Stored(Narrow::Float8E4M3),
        Stored(Narrow::Float8E5M2),
        Plain(BF16),
        Stored(Narrow::Float8E5M2Fnuz),
    ]
};

fn element_type(code: c_int) -> Result<ElementType> {
    let found = (1..).zip(TYPES).find(|(known, _)| *known == code);
    Ok(found.ok_or_else(|| Error::invalid_input(format!("{code} is no element type")))?.1)
}

#[derive(Clone, PartialEq)]
pub struct Shape {
    pub element: ElementType,
    /// Those of a dynamic shape are its greatest.
    pub lengths: Vec<usize>,
    pub strides: Vec<usize>,
    /// Empty unless it is dynamic.
    ranges: Vec<SizeRange>,
}

impl Shape {
    pub fn dense(element: ElementType, lengths: &[usize]) -> Self {
        Self {
            element,
            lengths: lengths.into(),
            strides: dense_strides(lengths),
            ranges: Vec::new(),
        }
    }

    fn dynamic(element: ElementType, ranges: Vec<SizeRange>) -> Self {
        let greatest: Vec<_> = ranges.iter().map(|range| range.max).collect();
        Self { ranges, ..Self::dense(element, &greatest) }
    }

    pub fn of(signature: &Signature, interface: &Interface) -> Result<Self> {
        let ty = signature.ty.as_ref().ok_or_else(|| {
            Error::unsupported(format!(
                "only a run can tell the shape of {:?}",
                signature.port.name
            ))
        })?;
        let ranges = ty.shape.iter().map(|dim| interface.range_of(dim)).collect();
        let mut shape = Self::dynamic(ElementType::new(ty.dtype, signature.port.narrow), ranges);
        if shape.ranges.iter().all(|range| range.min == range.max) {
            shape.ranges.clear();
        }
        Ok(shape)
    }

    pub fn dtype(&self) -> DType {
        self.element.storage()
    }

    pub fn bytes(&self) -> Result<usize> {
        strided_bytes(self.dtype(), &self.lengths, &self.strides).ok_or_else(too_large)
    }

    fn elements(&self) -> Result<usize> {
        DType::U8.bytes_for(&self.lengths).ok_or_else(too_large)
    }

    pub fn is_standard(&self) -> bool {
        let mut axes = self.lengths.iter().zip(&self.strides).zip(dense_strides(&self.lengths));
        self.ranges.is_empty()
            && axes.all(|((&length, &stride), dense)| length <= 1 || stride == dense)
    }
}

fn too_large() -> Error {
    Error::invalid_input("the shape is too large")
}

type Optimals = Vec<usize>;
pub type Ranges = Vec<SizeRange>;
pub type Shapes = Vec<Shape>;
pub type NamedShapes = Vec<(CString, Shape)>;

handle!(Optimals, migraphx_optimals_destroy, migraphx_optimals_assign_to);
handle!(SizeRange, migraphx_dynamic_dimension_destroy, migraphx_dynamic_dimension_assign_to);
handle!(Ranges, migraphx_dynamic_dimensions_destroy, migraphx_dynamic_dimensions_assign_to);
handle!(Shape, migraphx_shape_destroy, migraphx_shape_assign_to);
handle!(Shapes, migraphx_shapes_destroy, migraphx_shapes_assign_to);
handle!(
    NamedShapes,
    migraphx_program_parameter_shapes_destroy,
    migraphx_program_parameter_shapes_assign_to
);

#[unsafe(no_mangle)]
unsafe extern "C" fn migraphx_optimals_create(
    out: Out<Box<Optimals>>,
    sizes: *const usize,
    count: usize,
) -> Status {
    // SAFETY: the header asks for `count` sizes.
    create(out, || Ok(unsafe { list(sizes, count) }?.to_vec()))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_dynamic_dimension_create_min_max(
    out: Out<Box<SizeRange>>,
    min: usize,
    max: usize,
) -> Status {
    create(out, || Ok(SizeRange { min, max, optimals: Vec::new() }))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_dynamic_dimension_create_min_max_optimals(
    out: Out<Box<SizeRange>>,
    min: usize,
    max: usize,
    optimals: Option<&Optimals>,
) -> Status {
    create(out, || Ok(SizeRange { min, max, optimals: given(optimals)?.clone() }))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_dynamic_dimension_is_fixed(
    out: Out<bool>,
    range: Option<&SizeRange>,
) -> Status {
    answer(out, || given(range).map(|range| range.min == range.max))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_dynamic_dimension_equal(
    out: Out<bool>,
    a: Option<&SizeRange>,
    b: Option<&SizeRange>,
) -> Status {
    answer(out, || Ok(given(a)? == given(b)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn migraphx_dynamic_dimensions_create(
    out: Out<Box<Ranges>>,
    ranges: *const Option<&SizeRange>,
    count: usize,
) -> Status {
    // SAFETY: the header asks for `count` handles.
    create(out, || unsafe { list(ranges, count) }?.iter().map(|&it| given(it).cloned()).collect())
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_dynamic_dimensions_size(out: Out<usize>, ranges: Option<&Ranges>) -> Status {
    answer(out, || Ok(given(ranges)?.len()))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_dynamic_dimensions_get<'a>(
    out: Out<&'a SizeRange>,
    ranges: Option<&'a Ranges>,
    position: usize,
) -> Status {
    answer(out, || element(given(ranges)?, position))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn migraphx_shape_create(
    out: Out<Box<Shape>>,
    code: c_int,
    lengths: *const usize,
    rank: usize,
) -> Status {
    // SAFETY: the header asks for `rank` lengths.
    create(out, || Ok(Shape::dense(element_type(code)?, unsafe { list(lengths, rank) }?)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn migraphx_shape_create_with_strides(
    out: Out<Box<Shape>>,
    code: c_int,
    lengths: *const usize,
    rank: usize,
    strides: *const usize,
    stride_count: usize,
) -> Status {
    create(out, || {
        if stride_count != rank {
            return Err(Error::invalid_input(format!(
                "{rank} axes cannot have {stride_count} strides"
            )));
        }
        // SAFETY: the header asks for as many of each.
        let (lengths, strides) = unsafe { (list(lengths, rank)?, list(strides, rank)?.to_vec()) };
        Ok(Shape { strides, ..Shape::dense(element_type(code)?, lengths) })
    })
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_shape_create_scalar(out: Out<Box<Shape>>, code: c_int) -> Status {
    create(out, || Ok(Shape::dense(element_type(code)?, &[])))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_shape_create_dynamic(
    out: Out<Box<Shape>>,
    code: c_int,
    ranges: Option<&Ranges>,
) -> Status {
    create(out, || Ok(Shape::dynamic(element_type(code)?, given(ranges)?.clone())))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_shape_lengths(
    out: Out<*const usize>,
    count: Out<usize>,
    shape: Option<&Shape>,
) -> Status {
    guard(|| lend(out, count, &given(shape)?.lengths))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_shape_strides(
    out: Out<*const usize>,
    count: Out<usize>,
    shape: Option<&Shape>,
) -> Status {
    guard(|| lend(out, count, &given(shape)?.strides))
}

fn lend(out: Out<*const usize>, count: Out<usize>, sizes: &[usize]) -> Result<()> {
    put(out, sizes.as_ptr()).and_then(|()| put(count, sizes.len()))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_shape_dyn_dims(out: Out<Box<Ranges>>, shape: Option<&Shape>) -> Status {
    create(out, || Ok(given(shape)?.ranges.clone()))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_shape_type(out: Out<c_int>, shape: Option<&Shape>) -> Status {
    answer(out, || {
        let element = given(shape)?.element;
        let found = (1..).zip(TYPES).find(|(_, known)| *known == element);
        Ok(found.ok_or_else(|| Error::unsupported(format!("C has no name for {element:?}")))?.0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_shape_elements(out: Out<usize>, shape: Option<&Shape>) -> Status {
    answer(out, || given(shape)?.elements())
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_shape_bytes(out: Out<usize>, shape: Option<&Shape>) -> Status {
    answer(out, || given(shape)?.bytes())
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_shape_ndim(out: Out<usize>, shape: Option<&Shape>) -> Status {
    answer(out, || Ok(given(shape)?.lengths.len()))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_shape_equal(out: Out<bool>, a: Option<&Shape>, b: Option<&Shape>) -> Status {
    answer(out, || Ok(given(a)? == given(b)?))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_shape_standard(out: Out<bool>, shape: Option<&Shape>) -> Status {
    answer(out, || Ok(given(shape)?.is_standard()))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_shape_dynamic(out: Out<bool>, shape: Option<&Shape>) -> Status {
    answer(out, || Ok(!given(shape)?.ranges.is_empty()))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_shape_index(
    out: Out<usize>,
    shape: Option<&Shape>,
    position: usize,
) -> Status {
    answer(out, || {
        let shape = given(shape)?;
        if position >= shape.bytes().and(shape.elements())? {
            return Err(Error::invalid_input(format!("the shape has no element {position}")));
        }
        Ok(strided_offset(&shape.lengths, &shape.strides, position))
    })
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_shapes_size(out: Out<usize>, shapes: Option<&Shapes>) -> Status {
    answer(out, || Ok(given(shapes)?.len()))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_shapes_get<'a>(
    out: Out<&'a Shape>,
    shapes: Option<&'a Shapes>,
    position: usize,
) -> Status {
    answer(out, || element(given(shapes)?, position))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_program_parameter_shapes_size(
    out: Out<usize>,
    shapes: Option<&NamedShapes>,
) -> Status {
    answer(out, || Ok(given(shapes)?.len()))
}

#[unsafe(no_mangle)]
extern "C" fn migraphx_program_parameter_shapes_get<'a>(
    out: Out<&'a Shape>,
    shapes: Option<&'a NamedShapes>,
    name: Text,
) -> Status {
    answer(out, || {
        let name = name.get()?;
        let found = given(shapes)?.iter().find(|(known, _)| known.to_str() == Ok(name));
        Ok(&found.ok_or_else(|| Error::invalid_input(format!("there is no parameter {name:?}")))?.1)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn migraphx_program_parameter_shapes_names(
    out: *mut MaybeUninit<*const c_char>,
    shapes: Option<&NamedShapes>,
) -> Status {
    guard(|| {
        let shapes = given(shapes)?;
        if !shapes.is_empty() {
            // SAFETY: the header asks for room for every name.
            let slots = given(
                (!out.is_null()).then(|| unsafe { slice::from_raw_parts_mut(out, shapes.len()) }),
            )?;
            slots
                .iter_mut()
                .zip(shapes)
                .for_each(|(slot, (name, _))| _ = slot.write(name.as_ptr()));
        }
        Ok(())
    })
}
