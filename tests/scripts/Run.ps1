# Runs suites of this folder on the scripts of an unpacked zip. It needs no Windows and changes none.

[CmdletBinding()]
param([Parameter(Mandatory)][string]$Zip, [Parameter(Mandatory)][string[]]$Suites)

Set-StrictMode -Version 3
$ErrorActionPreference = 'Stop'
$Zip = Convert-Path -LiteralPath $Zip
$Tests = $PSScriptRoot
$Scratch = Join-Path ([IO.Path]::GetTempPath()) "ribs [test] $([char]0xE9) $([guid]::NewGuid())"
$Failures = [Collections.Generic.List[string]]::new()

function Test-Case([string]$Name, [scriptblock]$Body) {
    try {
        $null = & $Body
        Write-Host "ok      $Name"
    } catch {
        $Failures.Add($Name)
        Write-Host "FAILED  $Name`n$_`n$($_.ScriptStackTrace)"
    }
}

function Assert-Equal($Actual, $Expected) {
    if (($Actual -join '|') -cne ($Expected -join '|')) { throw "Expected '$($Expected -join '|')', but got '$($Actual -join '|')'." }
}

function Assert-Contains([string]$Text, [string[]]$Parts) {
    foreach ($part in $Parts) { if (-not $Text.Contains($part)) { throw "'$part' is not in:`n$Text" } }
}

function New-Folder { [IO.Directory]::CreateDirectory((Join-Path $Scratch ([IO.Path]::GetRandomFileName()))).FullName }

# A copy of the zip of this version, with the stand-in for Windows, and with its large files emptied.
function New-Zip([string]$Version) {
    $folder = New-Folder
    foreach ($file in [IO.Directory]::GetFiles($Zip, '*', 'AllDirectories')) {
        $copy = $folder + $file.Substring($Zip.Length)
        $null = [IO.Directory]::CreateDirectory([IO.Path]::GetDirectoryName($copy))
        switch -Regex ($file) {
            '\.(exe|pdb|sys|zip)$' { [IO.File]::WriteAllText($copy, ''); break }
            '\.inf$' { [IO.File]::WriteAllText($copy, ([IO.File]::ReadAllText($file) -replace '(?m)^(DriverVer.*,)[\d.]+', "`${1}$Version")); break }
            'lib.System\.ps1$' { [IO.File]::Copy((Join-Path $Tests 'StandIn.ps1'), $copy); break }
            default { [IO.File]::Copy($file, $copy) }
        }
    }
    $folder
}

# Runs a script of a zip, requires its exit code, and returns what it said.
function Invoke-Script([string]$Folder, [string]$Name, [hashtable]$Arguments, [int]$ExitCode) {
    $said = (& (Join-Path $Folder "scripts/$Name") @Arguments 6>&1) -join "`n"
    if ($LASTEXITCODE -ne $ExitCode) { throw "$Name exited with $LASTEXITCODE, not ${ExitCode}:`n$said" }
    $said
}

. (Join-Path $Tests 'Machine.ps1')
try {
    foreach ($suite in $Suites) { & (Join-Path $Tests "$suite.Tests.ps1") }
} finally {
    if (Test-Path -LiteralPath $Scratch) { Remove-Item -LiteralPath $Scratch -Recurse -Force }
}
exit [int]($Failures.Count -gt 0)
