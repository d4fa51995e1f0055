//! What every call shares: its status, its error message, and the pointers that C passes.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;
use std::path::PathBuf;
use std::slice;

use hipwright::error::contain_panic;
use hipwright::{Error, ErrorKind, Result};

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub enum Status {
    Success = 0,
    BadParameter = 1,
    UnknownTarget = 3,
    UnknownError = 4,
}

/// `hipwright_error_kind`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
enum Kind {
    #[default]
    None,
    Other,
    InvalidInput,
    OutOfMemory,
    DeviceLost,
    Timeout,
}

thread_local!(static LAST_ERROR: RefCell<(CString, Kind)> = RefCell::default());

/// Does a call's work. No panic gets past it.
pub fn guard(work: impl FnOnce() -> Result<()>) -> Status {
    let Err(error) = contain_panic(work) else { return Status::Success };
    let (status, kind) = match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::SizeMismatch => {
            (Status::BadParameter, Kind::InvalidInput)
        }
        ErrorKind::OutOfMemory => (Status::UnknownError, Kind::OutOfMemory),
        ErrorKind::DeviceLost => (Status::UnknownError, Kind::DeviceLost),
        ErrorKind::Interrupted => (Status::UnknownError, Kind::Timeout),
        _ => (Status::UnknownError, Kind::Other),
    };
    // A thread that is ending has no storage left, and keeps no message.
    _ = LAST_ERROR.try_with(|last| last.replace((c_text(&error.to_string()), kind)));
    status
}

#[unsafe(no_mangle)]
extern "C" fn hipwright_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().0.as_ptr()).unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn hipwright_last_error_kind() -> Kind {
    LAST_ERROR.try_with(|last| last.borrow().1).unwrap_or_default()
}

pub fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

pub fn given<T>(pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| Error::invalid_input("a pointer is null"))
}

/// Where a result goes.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

pub fn put<T>(out: Out<T>, value: T) -> Result<()> {
    given(out)?.write(value);
    Ok(())
}

/// A whole call that gives a value.
pub fn answer<T>(out: Out<T>, work: impl FnOnce() -> Result<T>) -> Status {
    guard(|| {
        given(out)?.write(work()?);
        Ok(())
    })
}

/// A whole call that gives a new handle.
pub fn create<T>(out: Out<Box<T>>, work: impl FnOnce() -> Result<T>) -> Status {
    answer(out, || work().map(Box::new))
}

/// A whole call that changes an object.
pub fn change<T>(object: Option<&mut T>, work: impl FnOnce(&mut T) -> Result<()>) -> Status {
    guard(|| work(given(object)?))
}

/// A string that ends in a zero. Only C makes one.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn get(&self) -> Result<&str> {
        let text = self.bytes()?.to_str();
        text.map_err(|_| Error::invalid_input("a string is not UTF-8"))
    }

    pub fn path(&self) -> Result<PathBuf> {
        #[cfg(unix)]
        return Ok(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(
            self.bytes()?.to_bytes(),
        )
        .into());
        #[cfg(not(unix))]
        return self.get().map(PathBuf::from);
    }

    fn bytes(&self) -> Result<&CStr> {
        // SAFETY: the caller passed a string, or null.
        given((!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }))
    }
}

/// # Safety
/// `start` is null, or points to `length` elements that stay as they are during the call.
pub unsafe fn list<'a, T>(start: *const T, length: usize) -> Result<&'a [T]> {
    if length == 0 {
        return Ok(&[]);
    }
    let is_possible = !start.is_null() && length <= isize::MAX as usize / size_of::<T>();
    // SAFETY: passed on to the caller.
    given(is_possible.then(|| unsafe { slice::from_raw_parts(start, length) }))
}

pub fn element<T>(items: &[T], position: usize) -> Result<&T> {
    let absent = || Error::invalid_input(format!("there is no item {position} of {}", items.len()));
    items.get(position).ok_or_else(absent)
}

/// The `_destroy` and `_assign_to` calls of a handle.
macro_rules! handle {
    ($object:ty, $destroy:ident, $assign:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $destroy(object: Option<Box<$object>>) -> $crate::call::Status {
            $crate::call::guard(|| {
                drop(object);
                Ok(())
            })
        }

        /// The two may be one object, so they arrive as plain pointers.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $assign(
            to: *mut $object,
            from: *const $object,
        ) -> $crate::call::Status {
            $crate::call::guard(|| {
                // SAFETY: each is a handle or null, and the first borrow ends before the second.
                unsafe {
                    let copy = $crate::call::given(from.as_ref())?.clone();
                    *$crate::call::given(to.as_mut())? = copy;
                }
                Ok(())
            })
        }
    };
}
pub(crate) use handle;
