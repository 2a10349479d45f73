name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      # The Linux guests need Debian 12 as their host, and some tests make network namespaces.
      image: rust:1.95-bookworm
      options: --privileged
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: rustup component add clippy rustfmt
      - run: cargo xtask test

  windows:
    # Later images have no WDK.
    runs-on: windows-2022
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95.0 --profile minimal && rustup default 1.95.0
      - name: Build with the WDK, and sign with Inf2Cat and signtool
        run: cargo xtask package
      - uses: actions/upload-artifact@v4
        with:
          name: ribs
          path: dist/ribs.zip
          if-no-files-found: error
      - name: Check with InfVerif and signtool
        run: |
          $PSNativeCommandUseErrorActionPreference = $true
          $kit = "${env:ProgramFiles(x86)}\Windows Kits\10"
          $infverif = Get-Item "$kit\Tools\*\x64\infverif.exe" | Select-Object -Last 1
          $signtool = Get-Item "$kit\bin\10.*\x64\signtool.exe" | Select-Object -Last 1
          certutil -addstore Root dist\ribs-test.cer
          & $signtool verify /pa dist\ribs.exe
          dist\ribs.exe --help
          foreach ($inf in Get-Item dist\ribs-*\*.inf) {
              & $infverif /w /v $inf
              $drivers = Get-Item "$($inf.DirectoryName)\*.sys"
              & $signtool verify /pa $drivers
              & $signtool verify /pa /c ($inf.FullName -replace 'inf$', 'cat') $inf $drivers
          }
      - name: Test the scripts under Windows PowerShell 5.1
        shell: powershell
        run: .\tests\scripts\Run.ps1 dist Form, Install, Verifier

  verifier:
    needs: windows
    # A self-hosted runner must not run what a stranger's pull request brings.
    if: vars.VERIFIER_VM != '' && github.event_name != 'pull_request'
    runs-on: [self-hosted, windows, hyper-v]
    timeout-minutes: 120
    concurrency: verifier-vm
    defaults:
      run:
        shell: powershell -NoProfile -NonInteractive -ExecutionPolicy Bypass -Command ". '{0}'"
    steps:
      - name: Clear the last run
        run: Get-ChildItem | Where-Object Name -in ribs, ribs.zip, results | Remove-Item -Recurse -Force
      - uses: actions/download-artifact@v4
        with:
          name: ribs
      - name: Run the drivers under Driver Verifier
        env:
          VM: ${{ vars.VERIFIER_VM }}
          SNAPSHOT: ${{ vars.VERIFIER_SNAPSHOT }}
          VM_USER: ${{ vars.VERIFIER_USER }}
          VM_PASSWORD: ${{ secrets.VERIFIER_PASSWORD }}
        run: |
          Expand-Archive ribs.zip ribs
          $password = ConvertTo-SecureString $env:VM_PASSWORD -AsPlainText -Force
          $credential = [pscredential]::new($env:VM_USER, $password)
          .\ribs\scripts\Invoke-RibsVerifier.ps1 -VMName $env:VM -Snapshot $env:SNAPSHOT -Credential $credential -OutputPath results
          exit $LASTEXITCODE
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: verifier
          path: results
