"""What the operating system is asked: CPUs, memory, process trees and private folders."""
