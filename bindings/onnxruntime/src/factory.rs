//! The library's entry points, and the devices that it offers.

use std::ffi::{CStr, c_char, c_void};
use std::{ptr, slice};

use hipwright::session::Settings;
use hipwright::target::Target;
use hipwright::target::gpu::driver::{Device, Vendor};
use hipwright::{Error, ErrorKind, Result};
use ort_sys::{
    OrtApiBase, OrtEpDevice, OrtHardwareDevice, OrtHardwareDeviceType, OrtKeyValuePairs, OrtLogger,
    OrtSessionOptions, OrtStatusPtr as Status,
};

use crate::abi::{self, Factory, Object};
use crate::api::{self, Logger, c_text, check, get, guard, ort, read_pairs};
use crate::provider;

pub const NAME: &CStr = c"HipwrightExecutionProvider";

/// # Safety
/// As `CreateEpApiFactoriesFn` in ONNX Runtime's header says. The same goes for each callback.
#[unsafe(no_mangle)]
unsafe extern "system" fn CreateEpFactories(
    _registered_name: *const c_char,
    base: &OrtApiBase,
    _logger: *const OrtLogger,
    factories: *mut *mut Factory,
    room: usize,
    count: &mut usize,
) -> Status {
    // SAFETY: it is ONNX Runtime's.
    unsafe { api::connect(base) };
    guard(|| {
        if api::is_before([1, abi::VERSION, 0]) || room == 0 {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "the plugin needs ONNX Runtime 1.23 or later",
            ));
        }
        let factory = Factory {
            version: abi::VERSION,
            name,
            vendor,
            supported_devices,
            create_provider,
            release_provider: provider::release,
            vendor_id,
            release,
            validate_compiled_model: None,
            create_allocator: create_nothing,
            release_allocator,
            create_data_transfer,
            is_stream_aware,
            create_stream: create_nothing,
        };
        // SAFETY: there is room for one.
        unsafe { factories.write(Object::hand_over(factory, ())) };
        *count = 1;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "system" fn ReleaseEpFactory(factory: *mut Factory) -> Status {
    // SAFETY: `CreateEpFactories` made it.
    unsafe { Object::<_, ()>::release(factory) };
    Status::default()
}

pub extern "system" fn name<T>(_: *const T) -> *const c_char {
    NAME.as_ptr()
}

extern "system" fn vendor(_: *const Factory) -> *const c_char {
    c"hipwright".as_ptr()
}

extern "system" fn vendor_id(_: *const Factory) -> u32 {
    0
}

extern "system" fn release(_: *const Factory) -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

// Tensors cross to ONNX Runtime in host memory, so it needs no allocator, copier or stream of ours.

unsafe extern "system" fn create_nothing(
    _: *mut Factory,
    _: *const c_void,
    _: *const c_void,
    out: *mut *mut c_void,
) -> Status {
    // SAFETY: it is the place for the result.
    unsafe { out.write(ptr::null_mut()) };
    Status::default()
}

unsafe extern "system" fn create_data_transfer(
    this: *mut Factory,
    out: *mut *mut c_void,
) -> Status {
    // SAFETY: it is the place for the result.
    unsafe { create_nothing(this, ptr::null(), ptr::null(), out) }
}

extern "system" fn release_allocator(_: *mut Factory, _: *mut c_void) {}

extern "system" fn is_stream_aware(_: *const Factory) -> bool {
    false
}

/// One of our devices, and the hardware that ONNX Runtime lists it under.
struct Offer {
    hardware: *const OrtHardwareDevice,
    target: Target,
    number: usize,
    name: String,
}

/// Our GPUs, then the CPU. In a container ONNX Runtime often sees no GPU; ours then go under the CPU.
///
/// # Safety
/// The devices are alive.
unsafe fn offers(hardware: &[*const OrtHardwareDevice], room: usize) -> Vec<Offer> {
    // SAFETY: passed on to the caller.
    let identify =
        |it| unsafe { (ort!(HardwareDevice_Type(it)), ort!(HardwareDevice_VendorId(it))) };
    let mut free = hardware.to_vec();
    let is_cpu = |&it: &_| identify(it).0 == OrtHardwareDeviceType::OrtHardwareDeviceType_CPU;
    let Some(cpu) = hardware.iter().copied().find(is_cpu).filter(|_| room > 0) else {
        return Vec::new();
    };
    let mut offers = Vec::new();
    for (number, device) in Device::all().unwrap_or_default().iter().enumerate().take(room - 1) {
        let pci_vendor =
            if device.architecture().vendor() == Vendor::Amd { 0x1002 } else { 0x10de };
        let wanted = (OrtHardwareDeviceType::OrtHardwareDeviceType_GPU, pci_vendor);
        let hardware =
            free.iter().position(|&it| identify(it) == wanted).map_or(cpu, |at| free.remove(at));
        offers.push(Offer {
            hardware,
            target: Target::Gpu,
            number,
            name: device.facts().name.clone(),
        });
    }
    offers.push(Offer { hardware: cpu, target: Target::Cpu, number: 0, name: "CPU".into() });
    offers
}

unsafe extern "system" fn supported_devices(
    this: *mut Factory,
    hardware: *const *const OrtHardwareDevice,
    hardware_count: usize,
    devices: *mut *mut OrtEpDevice,
    room: usize,
    count: *mut usize,
) -> Status {
    // SAFETY: the lists have those lengths, and the metadata is copied.
    guard(|| unsafe {
        count.write(0);
        for Offer { hardware, target, number, name } in
            offers(slice::from_raw_parts(hardware, hardware_count), room)
        {
            let mut metadata = ptr::null_mut();
            ort!(CreateKeyValuePairs(&mut metadata));
            for (key, value) in [
                (c"target", target.to_string()),
                (c"device_id", number.to_string()),
                (c"name", name),
            ] {
                ort!(AddKeyValuePair(metadata, key.as_ptr(), c_text(&value).as_ptr()));
            }
            let create = api::provider_api().create_device;
            let status = create(this, hardware, metadata, ptr::null(), devices.add(*count));
            ort!(ReleaseKeyValuePairs(metadata));
            check(status)?;
            *count += 1;
        }
        Ok(())
    })
}

unsafe extern "system" fn create_provider(
    _: *mut Factory,
    _hardware: *const *const OrtHardwareDevice,
    metadata: *const *const OrtKeyValuePairs,
    device_count: usize,
    options: *const OrtSessionOptions,
    logger: *const OrtLogger,
    out: *mut *mut abi::Provider,
) -> Status {
    // SAFETY: there is metadata for each device, and the entries are ours to release.
    guard(|| unsafe {
        // Given several devices, a session runs on the first.
        let device = if device_count > 0 { read_pairs(*metadata) } else { Vec::new() };
        let entries = get!(GetSessionOptionsConfigEntries(options))?;
        let configuration = read_pairs(entries);
        ort!(ReleaseKeyValuePairs(entries));
        out.write(provider::create(settings(device, configuration)?, Logger(logger)));
        Ok(())
    })
}

/// The device's metadata says where to run, unless the provider's options say otherwise.
fn settings(
    mut pairs: Vec<(String, String)>,
    configuration: Vec<(String, String)>,
) -> Result<Settings> {
    let prefix = format!("ep.{}.", NAME.to_string_lossy().to_lowercase());
    pairs.retain(|(key, _)| key == "target" || key == "device_id");
    let own = |(key, value): (String, String)| Some((key.strip_prefix(&prefix)?.to_owned(), value));
    pairs.extend(configuration.into_iter().filter_map(own));
    let settings = Settings::new(Target::Cpu, &pairs)?;
    match &settings.unknown[..] {
        [] => Ok(settings),
        unknown => Err(Error::invalid_input(format!("there are no options {unknown:?}"))),
    }
}
