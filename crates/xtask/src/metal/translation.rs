//! A WGSL shader as the Metal source that wgpu would give Apple's compiler, and the C++ that calls it.

use std::fmt::Write;

use anyhow::{Context, Result, anyhow};
use naga::ShaderStage::Compute;
use naga::back::{msl, pipeline_constants};
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy::Unchecked};
use naga::valid::{ValidationFlags, Validator};

/// As in `emulator.h`.
const GROUP_SLOTS: u32 = 8;
const IMMEDIATES_SLOT: u8 = 24;
const SIZES_SLOT: u8 = 25;

/// That of macOS 14. naga writes the same for later ones.
const LANGUAGE: (u8, u8) = (3, 1);

/// The options are those of wgpu-hal's `load_shader`, for a module without run-time checks.
pub fn translate(wgsl: &str, entry_point: &str) -> Result<String> {
    let module =
        naga::front::wgsl::parse_str(wgsl).map_err(|error| anyhow!(error.emit_to_string(wgsl)))?;
    let info = Validator::new(ValidationFlags::all(), msl::supported_capabilities())
        .subgroup_stages(naga::valid::ShaderStages::COMPUTE)
        .subgroup_operations(naga::valid::SubgroupOperationSet::all())
        .validate(&module)
        .map_err(|error| anyhow!(error.emit_to_string(wgsl)))?;
    let only = Some((Compute, entry_point));
    let (module, info) =
        pipeline_constants::process_overrides(&module, &info, only, &Default::default())?;

    let bindings = module.global_variables.iter().filter_map(|(_, variable)| variable.binding);
    let target = |binding: naga::ResourceBinding| {
        let buffer = Some((binding.group * GROUP_SLOTS + binding.binding) as u8);
        (binding, msl::BindTarget { buffer, mutable: true, ..Default::default() })
    };
    let resources = msl::EntryPointResources {
        resources: bindings.map(target).collect(),
        immediates_buffer: Some(IMMEDIATES_SLOT),
        sizes_buffer: Some(SIZES_SLOT),
    };
    let options = msl::Options {
        lang_version: LANGUAGE,
        per_entry_point_map: [(entry_point.to_owned(), resources)].into(),
        fake_missing_bindings: false,
        bounds_check_policies: BoundsCheckPolicies {
            index: Unchecked,
            buffer: Unchecked,
            image_load: Unchecked,
            binding_array: Unchecked,
        },
        zero_initialize_workgroup_memory: false,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        ..Default::default()
    };
    let pipeline = msl::PipelineOptions {
        entry_point: Some((Compute, entry_point.to_owned())),
        ..Default::default()
    };
    let (source, mut translated) = msl::write_string(&module, &info, &options, &pipeline)?;
    let kernel = translated.entry_point_names.remove(0)?;
    let entry = module.entry_points.iter().find(|entry| entry.name == entry_point);
    let launch = launch(&source, &kernel, entry.context("no such entry point")?.workgroup_size)?;
    // In a namespace, its names cannot clash with the emulator's.
    Ok(format!("#include <metal_stdlib>\nnamespace translated {{\n{source}{launch}"))
}

/// The `Shader` of `emulator.h`. It gives each parameter of the kernel what its attribute names, and
/// one that has none its own threadgroup memory.
fn launch(source: &str, kernel: &str, [wide, high, deep]: [u32; 3]) -> Result<String> {
    let (_, rest) = source.split_once(&format!("kernel void {kernel}(\n")).context("no kernel")?;
    let (mut shared, mut arguments) = (String::new(), Vec::new());
    for parameter in rest.lines().take_while(|line| !line.starts_with(')')) {
        if let Some((_, attribute)) = parameter.split_once("[[") {
            arguments.push(format!("inputs.{}", attribute.trim_end_matches(']')));
        } else {
            let (kind, name) = parameter[2..].split_once("& ").context(parameter.to_owned())?;
            writeln!(shared, "    alignas(16) {kind} {name};")?;
            arguments.push(format!("shared.{name}"));
        }
    }
    let arguments = arguments.join(", ");
    Ok(format!(
        r#"
struct Shared_ {{
{shared}}};
}}  // namespace translated

using translated::Shared_;
static_assert(sizeof(Shared_) <= 32 << 10, "Metal has 32 KB for a threadgroup");
extern "C" const Shader shader = {{{{{wide}, {high}, {deep}}}, sizeof(Shared_), [](const void* launch) {{
    const Inputs inputs = {{*(const Launch*)launch, {{{wide}, {high}, {deep}}}}};
    Shared_& shared = *(Shared_*)dynamic_memory;
    if (threadIdx.x < inputs.threads) translated::{kernel}({arguments});
}}}};
"#
    ))
}
