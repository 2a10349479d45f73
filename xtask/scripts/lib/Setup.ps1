# What Install-Ribs.ps1 does, and in which order.

$MinimumBuild = 19041
$TrustStores = 'Root', 'TrustedPublisher'

# Each reason why drivers cannot be added or removed here, with its remedy.
function Get-MachineObstacle([hashtable]$Windows) {
    if ($Windows.Build -lt $MinimumBuild) {
        "This is Windows build $($Windows.Build). Update to Windows 10 2004 (build $MinimumBuild), Windows 11, Server 2022 or later."
    }
    if ($Windows.Architecture -ne 'AMD64') {
        "This Windows is for $($Windows.Architecture). Use an x64 one."
    } elseif (-not $Windows.Is64BitShell) {
        'This PowerShell is a 32-bit one. Use the one that has no (x86) in its name.'
    }
    if (-not $Windows.Administrator) { "This needs an administrator's rights. Start PowerShell with 'Run as administrator'." }
}

# Each reason why Windows would not load the packages, with its remedy.
function Get-SigningObstacle([hashtable]$Windows, [object[]]$Packages, $Certificate) {
    foreach ($package in $Packages) {
        $catalog = [IO.Path]::ChangeExtension($package.Path, 'cat')
        if (-not [IO.File]::Exists($catalog)) { "$catalog is missing. Unpack the whole zip again."; continue }
        $signature = Get-AuthenticodeSignature -LiteralPath $catalog
        if (-not $Certificate) {
            if ($signature.Status -ne 'Valid') { "Windows does not trust $catalog, and $CertificateFile is missing. Unpack the whole zip again." }
        } elseif (-not $signature.SignerCertificate -or $signature.SignerCertificate.Thumbprint -ne $Certificate.Thumbprint) {
            "Windows finds no signature by $CertificateFile on $catalog ($($signature.Status)). Unpack one whole zip into an empty folder."
        }
    }
    # Without a test certificate, the packages are taken to have Microsoft's signature.
    if (-not $Certificate) { return }
    if ($Windows.Now -lt $Certificate.NotBefore -or $Windows.Now -gt $Certificate.NotAfter) {
        "$CertificateFile is valid from {0:s} to {1:s}, but this machine's clock says {2:s}. Set the clock, or sign with another certificate." -f
        $Certificate.NotBefore, $Certificate.NotAfter, $Windows.Now
    }
    if ($Windows.TestSigning) { return }
    if ($Windows.SecureBoot) {
        "Secure Boot is on, which forbids test signing. Suspend BitLocker if it is in use, and turn Secure Boot off in the firmware's settings." +
        ' For Hyper-V, stop the VM and run on its host: Set-VMFirmware NAME -EnableSecureBoot Off'
    }
    "Test signing is off. Suspend BitLocker if it is in use, run 'bcdedit /set testsigning on', and restart Windows."
}

function Read-Certificate([string]$Folder) {
    $path = Join-Path $Folder $CertificateFile
    if (-not [IO.File]::Exists($path)) { return }
    try { [Security.Cryptography.X509Certificates.X509Certificate2]::new($path) } catch { throw "$path is not a certificate. Unpack the whole zip again." }
}

function Get-UntrustingStore($Certificate) {
    $TrustStores | Where-Object { $Certificate -and -not (Test-StoredCertificate $_ $Certificate.Thumbprint) }
}

function Request-Trust($Certificate) {
    Write-Line "The drivers are signed by $($Certificate.Subject), thumbprint $($Certificate.Thumbprint)."
    Write-Line 'If this machine trusts that certificate, whoever has its key can sign drivers and programs for it.'
    # Read-Host throws where there is nobody to ask.
    try { "$(Read-Host 'Trust it? [y/N]')".Trim() -in 'y', 'yes' } catch { $false }
}

function Add-Trust($Certificate) {
    foreach ($store in Get-UntrustingStore $Certificate) {
        Write-Line "Adding the certificate to the machine's $store store."
        # Noted first, so that removal covers an installation that was cut short.
        Set-Journal (@(Get-Journal) + "$store\$($Certificate.Thumbprint)" | Select-Object -Unique)
        Add-StoredCertificate $store $Certificate
    }
}

# Puts the package's drivers on its devices. Returns whether Windows must restart.
function Update-Device($Package) {
    $behind = Get-RibsDevice $Package |
        Where-Object { $_.Present -and $_.HardwareId -in $Package.HardwareIds -and $_.Version -ne "$($Package.Version)" }
    $restart = $false
    foreach ($id in $behind | ForEach-Object { $_.ExactId } | Sort-Object -Unique) {
        Write-Line "Installing $($Package.Name) on $id."
        $restart = (Set-DeviceDriver $id $Package.Path) -or $restart
    }
    $restart
}

# Waits for the HCAs and their adapters to start. Returns whether Windows must restart first.
function Wait-Started([object[]]$Packages) {
    $outcome = Wait-Until 60 'Not every device has started.' {
        $devices = @(Get-RibsDevice $Packages | Where-Object { $_.Present -and $_.HardwareId })
        # CM_PROB_NEED_RESTART, and CM_PROB_DRIVER_FAILED_PRIOR_UNLOAD
        if ($devices | Where-Object { $_.Problem -in 14, 38 }) { return 'restart' }
        $faults = foreach ($device in $devices | Where-Object Problem -ne $Disabled) {
            if ($device.Problem -or -not $device.Inf) {
                Get-ProblemText $device
            } elseif (-not $device.IsChild -and -not ($devices | Where-Object Parent -eq $device.Instance)) {
                "$($device.Instance) has no network adapter."
            }
        }
        if ($faults) { throw ($faults -join "`n") }
        'started'
    }
    $outcome -eq 'restart'
}

function Remove-StoredPackage($Package) {
    Write-Line "Removing $($Package.Name) $($Package.Version) from the driver store."
    Invoke-PnPUtil '/delete-driver', ([IO.Path]::GetFileName($Package.Path)), '/uninstall'
}

# Returns whether Windows must restart.
function Install-Stack([object[]]$Packages, [bool]$SoftwareHca) {
    $restart = $false
    $replaced = @()
    $stored = @(Get-StoredPackage)
    foreach ($package in $Packages) {
        $versions = @($stored | Where-Object Name -eq $package.Name)
        foreach ($other in $versions | Where-Object Version -ne $package.Version) {
            $verb = if ($other.Version -lt $package.Version) { 'Upgrading' } else { 'Taking back' }
            Write-Line "$verb $($package.Name) from $($other.Version) to $($package.Version)."
            $replaced += $other
        }
        if (-not ($versions | Where-Object Version -eq $package.Version)) {
            Write-Line "Adding $($package.Name) $($package.Version) to the driver store."
            $restart = (Invoke-PnPUtil '/add-driver', $package.Path) -or $restart
        }
    }

    if ($SoftwareHca -and -not (Get-RibsHca $Packages | Where-Object HardwareId -eq $SoftwareHcaId)) {
        $owner = $Packages | Where-Object { $SoftwareHcaId -in $_.HardwareIds }
        if (-not $owner) { throw "No package here is for $SoftwareHcaId." }
        Write-Line 'Creating the software HCA.'
        $restart = (New-RootDevice 'ribs_soft' $SoftwareHcaId $owner.Class) -or $restart
        $restart = (Set-DeviceDriver $SoftwareHcaId $owner.Path) -or $restart
    }
    # Devices are updated in place, as removing one would lose its settings.
    foreach ($package in $Packages) { $restart = (Update-Device $package) -or $restart }
    # An old driver stays in memory until every device that uses it is down at once. Otherwise only
    # an HCA that has failed gets another try.
    $hcas = @(Get-RibsHca $Packages)
    $stale = @($hcas | Where-Object { $_.Problem -ne $Disabled -and ($replaced -or $_.Problem) } | ForEach-Object { $_.Instance })
    $restart = $restart -or (Restart-Device $stale) -or (Wait-Started $Packages)
    if ($replaced -and -not $restart) {
        # Adapters that were away while their HCA was down still have the old driver.
        foreach ($package in $Packages) { $restart = (Update-Device $package) -or $restart }
        $restart = $restart -or (Wait-Started $Packages)
    }
    # Or a new adapter would get whichever version is the newest.
    foreach ($other in $replaced) { $restart = (Remove-StoredPackage $other) -or $restart }

    if (-not $hcas) { Write-Line 'This machine has no InfiniBand card that ribs drives. -SoftwareHca adds an HCA that needs none.' }
    foreach ($hca in $hcas | Where-Object Problem -eq $Disabled) { Write-Line "$($hca.Instance) was disabled, and stays so." }
    $restart
}

# Returns whether Windows must restart.
function Uninstall-Stack([object[]]$Packages) {
    $restart = $false
    $stored = @(Get-StoredPackage)
    $infs = @($stored | ForEach-Object { [IO.Path]::GetFileName($_.Path) })
    # HCAs go first, and may take their children along. A card with another maker's driver stays.
    foreach ($isDue in { $_.HardwareId -eq $SoftwareHcaId -or (-not $_.IsChild -and $_.Inf -in $infs) }, { $_.IsChild }) {
        foreach ($device in Get-RibsDevice $stored | Where-Object $isDue) {
            Write-Line "Removing $($device.Instance)."
            $restart = (Invoke-PnPUtil '/remove-device', $device.Instance) -or $restart
        }
    }
    foreach ($package in $stored) { $restart = (Remove-StoredPackage $package) -or $restart }
    foreach ($service in $stored + $Packages | ForEach-Object { $_.Services } | Sort-Object -Unique) {
        # ERROR_SERVICE_DOES_NOT_EXIST, and ERROR_SERVICE_MARKED_FOR_DELETE
        $null = Invoke-Tool sc ('delete', $service) (0, 1060, 1072)
        Remove-EventSource $service
    }
    if ($stored) { $restart = (Invoke-PnPUtil '/scan-devices') -or $restart }
    foreach ($entry in Get-Journal) {
        $store, $thumbprint = $entry.Split('\')
        if (Test-StoredCertificate $store $thumbprint) {
            Write-Line "Removing certificate $thumbprint from the machine's $store store."
            Remove-StoredCertificate $store $thumbprint
        }
    }
    Remove-Journal
    $restart
}
