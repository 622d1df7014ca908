# Installs Spillway on Windows, into SPILLWAY_PREFIX or else the user's programs folder. Untested.
# SPILLWAY_RELEASE is the URL of a release's files. The copy in a release knows its own.
$ErrorActionPreference = 'Stop'
$release = if ($env:SPILLWAY_RELEASE) { $env:SPILLWAY_RELEASE } else { '@RELEASE@' }
$prefix = if ($env:SPILLWAY_PREFIX) { $env:SPILLWAY_PREFIX } else { "$env:LOCALAPPDATA\Programs\Spillway" }
if ($release.StartsWith('@')) { throw "Set SPILLWAY_RELEASE to the URL of a release's files." }

$archive = 'spillway-x86_64-pc-windows-msvc.tar.gz'
$stage = Join-Path ([IO.Path]::GetTempPath()) ([IO.Path]::GetRandomFileName())
New-Item -ItemType Directory -Force $stage, $prefix | Out-Null
try {
    foreach ($name in $archive, "$archive.sha256") {
        curl.exe --fail --silent --show-error --location --retry 3 --output "$stage\$name" "$release/$name"
        if ($LASTEXITCODE) { throw "Cannot download $release/$name. Check the connection." }
    }
    $listed = (Get-Content -Raw "$stage\$archive.sha256").Split(' ')[0]
    if ((Get-FileHash -Algorithm SHA256 "$stage\$archive").Hash -ne $listed) {
        throw "$archive has the wrong checksum. Try again."
    }
    & "$env:SystemRoot\System32\tar.exe" -xzf "$stage\$archive" -C $prefix
    if ($LASTEXITCODE) { throw "Cannot unpack into $prefix. Stop Spillway if it is running." }
} finally {
    Remove-Item -Recurse -Force $stage
}

$path = [Environment]::GetEnvironmentVariable('Path', 'User')
if (($path -split ';') -notcontains "$prefix\bin") {
    [Environment]::SetEnvironmentVariable('Path', "$path;$prefix\bin", 'User')
}
Write-Output "Installed in $prefix\bin. Open a new terminal, and try: spillway doctor"
