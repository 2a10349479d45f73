// The Windows calls that no cmdlet offers. Windows PowerShell 5.1 compiles this as C# 5.

using System;
using System.ComponentModel;
using System.Runtime.InteropServices;
using System.Text;

namespace Ribs
{
    public static class Native
    {
        const int SystemCodeIntegrityInformation = 103;
        const uint CODEINTEGRITY_OPTION_TESTSIGN = 0x2;
        const uint DICD_GENERATE_ID = 0x1;
        const uint SPDRP_HARDWAREID = 0x1;
        const uint DIF_REGISTERDEVICE = 0x19;
        const uint DI_NEEDRESTART = 0x80;
        const uint DI_NEEDREBOOT = 0x100;
        const int MAX_PATH = 260;
        const uint INSTALLFLAG_FORCE = 0x1;
        const uint INSTALLFLAG_NONINTERACTIVE = 0x4;
        const uint CM_LOCATE_DEVNODE_NORMAL = 0x0;
        const uint CM_DISABLE_UI_NOT_OK = 0x4;
        const uint CR_SUCCESS = 0x0;
        const uint CR_REMOVE_VETOED = 0x17;
        const uint CR_NOT_DISABLEABLE = 0x28;
        static readonly IntPtr INVALID_HANDLE_VALUE = new IntPtr(-1);

        [StructLayout(LayoutKind.Sequential)]
        public struct SYSTEM_CODEINTEGRITY_INFORMATION
        {
            public int Length;
            public uint CodeIntegrityOptions;
        }

        [StructLayout(LayoutKind.Sequential)]
        public struct SP_DEVINFO_DATA
        {
            public int cbSize;
            public Guid ClassGuid;
            public uint DevInst;
            public UIntPtr Reserved;
        }

        [StructLayout(LayoutKind.Sequential, CharSet = CharSet.Unicode)]
        public struct SP_DEVINSTALL_PARAMS_W
        {
            public int cbSize;
            public uint Flags;
            public uint FlagsEx;
            public IntPtr hwndParent;
            public IntPtr InstallMsgHandler;
            public IntPtr InstallMsgHandlerContext;
            public IntPtr FileQueue;
            public UIntPtr ClassInstallReserved;
            public uint Reserved;
            [MarshalAs(UnmanagedType.ByValTStr, SizeConst = MAX_PATH)]
            public string DriverPath;
        }

        [DllImport("ntdll.dll")]
        static extern int NtQuerySystemInformation(
            int kind, ref SYSTEM_CODEINTEGRITY_INFORMATION information, int length, out int returned);

        [DllImport("setupapi.dll", SetLastError = true)]
        static extern IntPtr SetupDiCreateDeviceInfoList(ref Guid classGuid, IntPtr window);

        [DllImport("setupapi.dll", SetLastError = true, CharSet = CharSet.Unicode)]
        static extern bool SetupDiCreateDeviceInfoW(
            IntPtr set, string name, ref Guid classGuid, string description, IntPtr window, uint flags,
            ref SP_DEVINFO_DATA device);

        [DllImport("setupapi.dll", SetLastError = true, CharSet = CharSet.Unicode)]
        static extern bool SetupDiSetDeviceRegistryPropertyW(
            IntPtr set, ref SP_DEVINFO_DATA device, uint property, byte[] value, int size);

        [DllImport("setupapi.dll", SetLastError = true)]
        static extern bool SetupDiCallClassInstaller(uint function, IntPtr set, ref SP_DEVINFO_DATA device);

        [DllImport("setupapi.dll", SetLastError = true, CharSet = CharSet.Unicode)]
        static extern bool SetupDiGetDeviceInstallParamsW(
            IntPtr set, ref SP_DEVINFO_DATA device, ref SP_DEVINSTALL_PARAMS_W parameters);

        [DllImport("setupapi.dll")]
        static extern bool SetupDiDestroyDeviceInfoList(IntPtr set);

        [DllImport("newdev.dll", SetLastError = true, CharSet = CharSet.Unicode)]
        static extern bool UpdateDriverForPlugAndPlayDevicesW(
            IntPtr window, string hardwareId, string fullInfPath, uint flags, out bool restart);

        [DllImport("cfgmgr32.dll", CharSet = CharSet.Unicode)]
        static extern uint CM_Locate_DevNodeW(out uint node, string instance, uint flags);

        [DllImport("cfgmgr32.dll")]
        static extern uint CM_Disable_DevNode(uint node, uint flags);

        [DllImport("cfgmgr32.dll")]
        static extern uint CM_Enable_DevNode(uint node, uint flags);

        // Whether the running kernel loads test-signed drivers. The boot configuration only says
        // whether the next one will.
        public static bool TestSigning()
        {
            var information = new SYSTEM_CODEINTEGRITY_INFORMATION();
            information.Length = Marshal.SizeOf(information);
            int returned;
            int status = NtQuerySystemInformation(
                SystemCodeIntegrityInformation, ref information, information.Length, out returned);
            if (status < 0)
            {
                throw new Win32Exception(status, string.Format("NtQuerySystemInformation failed with 0x{0:X8}", status));
            }
            return (information.CodeIntegrityOptions & CODEINTEGRITY_OPTION_TESTSIGN) != 0;
        }

        // Registers ROOT\name\NNNN, as yet without a driver. Returns whether Windows must restart.
        public static bool CreateRootDevice(string name, string hardwareId, Guid classGuid)
        {
            IntPtr set = SetupDiCreateDeviceInfoList(ref classGuid, IntPtr.Zero);
            Check(set != INVALID_HANDLE_VALUE, "SetupDiCreateDeviceInfoList");
            try
            {
                var device = new SP_DEVINFO_DATA();
                device.cbSize = Marshal.SizeOf(device);
                byte[] ids = Encoding.Unicode.GetBytes(hardwareId + "\0\0");
                Check(SetupDiCreateDeviceInfoW(set, name, ref classGuid, null, IntPtr.Zero, DICD_GENERATE_ID, ref device),
                    "SetupDiCreateDeviceInfo");
                Check(SetupDiSetDeviceRegistryPropertyW(set, ref device, SPDRP_HARDWAREID, ids, ids.Length),
                    "SetupDiSetDeviceRegistryProperty");
                Check(SetupDiCallClassInstaller(DIF_REGISTERDEVICE, set, ref device), "DIF_REGISTERDEVICE");
                var parameters = new SP_DEVINSTALL_PARAMS_W();
                parameters.cbSize = Marshal.SizeOf(parameters);
                Check(SetupDiGetDeviceInstallParamsW(set, ref device, ref parameters), "SetupDiGetDeviceInstallParams");
                return (parameters.Flags & (DI_NEEDREBOOT | DI_NEEDRESTART)) != 0;
            }
            finally
            {
                SetupDiDestroyDeviceInfoList(set);
            }
        }

        // Gives each present device with this ID the INF's driver, even if it has a newer one.
        // Returns whether Windows must restart.
        public static bool ForceDriver(string hardwareId, string fullInfPath)
        {
            bool restart;
            Check(
                UpdateDriverForPlugAndPlayDevicesW(
                    IntPtr.Zero, hardwareId, fullInfPath, INSTALLFLAG_FORCE | INSTALLFLAG_NONINTERACTIVE, out restart),
                "UpdateDriverForPlugAndPlayDevices");
            return restart;
        }

        // Lasts until Windows restarts. Returns false, with nothing changed, if the device is in use.
        public static bool DisableDevice(string instance)
        {
            uint result = CM_Disable_DevNode(Locate(instance), CM_DISABLE_UI_NOT_OK);
            if (result == CR_REMOVE_VETOED || result == CR_NOT_DISABLEABLE) return false;
            Check(result, "CM_Disable_DevNode", instance);
            return true;
        }

        public static void EnableDevice(string instance)
        {
            Check(CM_Enable_DevNode(Locate(instance), 0), "CM_Enable_DevNode", instance);
        }

        static uint Locate(string instance)
        {
            uint node;
            Check(CM_Locate_DevNodeW(out node, instance, CM_LOCATE_DEVNODE_NORMAL), "CM_Locate_DevNode", instance);
            return node;
        }

        static void Check(uint result, string call, string instance)
        {
            if (result == CR_SUCCESS) return;
            throw new InvalidOperationException(string.Format("{0} failed on {1} with CONFIGRET 0x{2:X}", call, instance, result));
        }

        static void Check(bool succeeded, string call)
        {
            if (succeeded) return;
            int error = Marshal.GetLastWin32Error();
            throw new Win32Exception(
                error, string.Format("{0} failed with 0x{1:X8}: {2}", call, error, new Win32Exception(error).Message));
        }
    }
}
