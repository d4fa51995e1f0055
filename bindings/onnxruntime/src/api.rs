//! Calls into ONNX Runtime, and the statuses and log lines that go back to it.

use std::ffi::{CStr, CString, c_char};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use hipwright::error::contain_panic;
use hipwright::logging::{self, Level};
use hipwright::{Error, ErrorKind, Result};
use ort_sys::{
    OrtApi, OrtApiBase, OrtErrorCode, OrtKeyValuePairs, OrtLogger, OrtLoggingLevel, OrtStatusPtr,
};

use crate::abi;

/// It may be shorter than `OrtApi`, so it is never made a reference.
pub static TABLE: AtomicPtr<OrtApi> = AtomicPtr::new(ptr::null_mut());
static RELEASE: OnceLock<Release> = OnceLock::new();

/// The numbers of a release of ONNX Runtime.
pub type Release = [u32; 3];

/// The latest version that has a call we use.
const WANTED_VERSION: u32 = 24;

/// Finds the table of calls. A release that is too old still gets one, to report that with.
///
/// # Safety
/// `base` is the one that ONNX Runtime passed.
pub unsafe fn connect(base: &OrtApiBase) {
    // SAFETY: the version is a static string, and each release has the tables up to its own.
    unsafe {
        let text = text((base.GetVersionString)());
        let mut numbers = text.split(|it: char| !it.is_ascii_digit()).map(str::parse);
        let release = *RELEASE
            .get_or_init(|| [(); 3].map(|()| numbers.next().and_then(Result::ok).unwrap_or(0)));
        let version = if release[0] == 1 { release[1].min(WANTED_VERSION) } else { WANTED_VERSION };
        TABLE.store((base.GetApi)(version).cast_mut(), Relaxed);
    }
}

pub fn is_before(release: Release) -> bool {
    RELEASE.get().is_none_or(|own| *own < release)
}

/// Calls a function of the table. Its arguments must be what ONNX Runtime's header asks for.
macro_rules! ort {
    ($name:ident($($argument:expr),*)) => {
        ((*$crate::api::TABLE.load(std::sync::atomic::Ordering::Relaxed)).$name)($($argument),*)
    };
}

/// As [`ort`], for a function that returns a status and writes its result through a last parameter.
macro_rules! get {
    ($name:ident($($argument:expr),*)) => {{
        let mut result = std::mem::MaybeUninit::zeroed();
        $crate::api::check($crate::api::ort!($name($($argument,)* result.as_mut_ptr())))
            .map(|()| result.assume_init())
    }};
}

/// As [`get`], for a pair of functions that count a list of pointers and then fill it.
macro_rules! get_list {
    ($count:ident, $fill:ident, $object:expr) => {
        $crate::api::get!($count($object)).and_then(|count| {
            let mut list = vec![std::ptr::null(); count];
            if count > 0 {
                $crate::api::check($crate::api::ort!($fill($object, list.as_mut_ptr(), count)))?;
            }
            Ok(list)
        })
    };
}
pub(crate) use {get, get_list, ort};

/// # Safety
/// `status` was just returned by ONNX Runtime.
pub unsafe fn check(status: OrtStatusPtr) -> Result<()> {
    if status.0.is_null() {
        return Ok(());
    }
    // SAFETY: the status is ours to read and release.
    unsafe {
        let message = text(ort!(GetErrorMessage(status.0)));
        ort!(ReleaseStatus(status.0));
        Err(Error::unsupported(format!("ONNX Runtime says: {message}")))
    }
}

/// Does a callback's work. No panic gets past it.
pub fn guard(work: impl FnOnce() -> Result<()>) -> OrtStatusPtr {
    let Err(error) = contain_panic(work) else { return OrtStatusPtr::default() };
    let code = match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::SizeMismatch => OrtErrorCode::ORT_INVALID_ARGUMENT,
        ErrorKind::DeviceLost => OrtErrorCode::ORT_EP_FAIL,
        _ => OrtErrorCode::ORT_FAIL,
    };
    // SAFETY: callbacks come after `connect`, and the message is copied.
    unsafe { ort!(CreateStatus(code, c_text(&format!("hipwright: {error}")).as_ptr())) }
}

pub fn provider_api() -> &'static abi::ProviderApi {
    // SAFETY: the table is static, and starts as the struct does.
    unsafe { &*ort!(GetEpApi()).cast() }
}

/// # Safety
/// `start` is null or a C string.
pub unsafe fn text(start: *const c_char) -> String {
    // SAFETY: passed on to the caller.
    let text = (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) });
    text.unwrap_or_default().to_string_lossy().into_owned()
}

pub fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// # Safety
/// `pairs` is alive.
pub unsafe fn read_pairs(pairs: *const OrtKeyValuePairs) -> Vec<(String, String)> {
    let (mut keys, mut values, mut count) = (ptr::null(), ptr::null(), 0);
    // SAFETY: both lists have `count` strings.
    unsafe {
        ort!(GetKeyValuePairs(pairs, &mut keys, &mut values, &mut count));
        (0..count).map(|at| (text(*keys.add(at)), text(*values.add(at)))).collect()
    }
}

/// A session's logger, which outlives its provider.
#[derive(Clone, Copy)]
pub struct Logger(pub *const OrtLogger);

// SAFETY: any thread may log.
unsafe impl Send for Logger {}
// SAFETY: as for `Send`.
unsafe impl Sync for Logger {}

impl Logger {
    /// Does `work`, whose log lines become the session's.
    pub fn during<T>(self, work: impl FnOnce() -> T) -> T {
        logging::forward(move |level, line| self.log(level, line), work)
    }

    fn log(self, level: Level, line: &str) {
        let severity = match level {
            Level::INFO => OrtLoggingLevel::ORT_LOGGING_LEVEL_INFO,
            _ => OrtLoggingLevel::ORT_LOGGING_LEVEL_WARNING,
        };
        let (line, file): (_, [ort_sys::os_char; 1]) = (c_text(line), [0]);
        // SAFETY: the logger is alive, and the strings are copied. A lost line is no failure.
        _ = unsafe {
            check(ort!(Logger_LogMessage(
                self.0,
                severity,
                line.as_ptr(),
                file.as_ptr(),
                0,
                c"hipwright".as_ptr()
            )))
        };
    }
}
